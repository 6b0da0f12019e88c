import gc

import pytest
from hypothesis import settings

from foveal.utils.notices import client_notices, notice_once
from tests.support.ray import local_ray  # noqa: F401 - a fixture

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Each full garbage collection would otherwise walk all that the tests have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _notices_not_yet_given():
    notice_once.cache_clear()
    client_notices.clear()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.checkpoints import save_llama  # imports transformers, which takes seconds

    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    """Takes images and video."""
    from tests.support.checkpoints import save_idefics3

    return save_idefics3(tmp_path_factory.mktemp("smolvlm"), video=True)


@pytest.fixture(scope="session")
def tiny_docling(tmp_path_factory):
    """A document model, by its vocabulary: a token that no small image needs becomes <doctag>."""
    from tests.support.checkpoints import save_idefics3

    folder = save_idefics3(tmp_path_factory.mktemp("docling"))
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<row_6_col_6>", "<doctag>"))
    return folder


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    from tests.support.dual_encoders import save_dual_encoder

    return save_dual_encoder(tmp_path_factory.mktemp("siglip"))
