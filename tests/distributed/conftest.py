from functools import partial
from unittest import mock

import pytest

from foveal.distributed import local
from tests.support.engines import noise, user
from tests.support.processes import fork_server
from tests.support.ranks import SMOLVLM, UNSPLIT, Yardstick, logprobs


class ForkedLauncher:
    """The real launcher, forked from one server for all tests, as each import of torch takes seconds."""

    def __init__(self, folder, ends):
        self._process = fork_server().Process(target=local.supervise, args=(folder, *ends))
        self._process.start()
        self.pid = self._process.pid

    def wait(self, timeout=None):
        self._process.join(timeout)
        self.returncode = self._process.exitcode


@pytest.fixture(scope="module")
def _forked_launchers():
    with mock.patch.object(local, "_start_launcher", ForkedLauncher):
        yield


@pytest.fixture(scope="session")
def smolvlm_yardstick():
    measure = partial(logprobs, conversations=[user(noise(), "What is in this picture?")], tokens=2)
    return Yardstick(SMOLVLM, measure, **UNSPLIT)
