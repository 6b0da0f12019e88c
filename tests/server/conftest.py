import pytest

from tests.server.client import served


@pytest.fixture(scope="session")
def _shared_server(tiny_smolvlm):
    with served(tiny_smolvlm, allowed_media_domains=["127.0.0.1"]) as client:
        yield client


@pytest.fixture
def server(_shared_server):
    """Has empty caches. A test fails if its requests leave anything behind."""
    _shared_server.forget()
    yield _shared_server
    _shared_server.wait_until_idle()
