from foveal import LLM
from tests.support.ranks import TENSOR, is_gone, processes_of
from tests.support.server import wait_until


def test_the_ranks_go_if_their_launcher_is_killed(tiny_llama):
    llm = LLM(tiny_llama, **TENSOR)
    launcher, *ranks = processes_of(llm)
    launcher.kill()
    assert "launcher has ended" in wait_until(llm._engine._core.executor.health_error)
    wait_until(lambda: all(map(is_gone, ranks)))
