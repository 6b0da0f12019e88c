from unittest import mock

import pytest

from foveal import LLM
from foveal.prompt.planner import Planner
from tests.support.media_fixtures import read_counter


@pytest.fixture(scope="session")
def _engine(tiny_smolvlm):
    return LLM(tiny_smolvlm)


@pytest.fixture
def llm(_engine):
    _engine.reset_prefix_cache()
    _engine.reset_mm_cache()
    return _engine


@pytest.fixture
def seen():
    """For each prompt that any engine has prepared, the numbers on the frames that its tower gets."""
    numbers, prepare = [], Planner.prepare

    def noting(*arguments):
        prepared = prepare(*arguments)
        numbers.append([read_counter(frame) for span in prepared.prompt.spans for frame in span.unit.pixels])
        return prepared

    with mock.patch.object(Planner, "prepare", noting):
        yield numbers
