from pathlib import Path

import pytest


@pytest.fixture(autouse=True, scope="module")
def _installed():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("package"))
        yield
