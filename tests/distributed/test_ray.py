"""Ranks as Ray actors. Each imports torch for itself, so these tests start few."""

from functools import partial

import psutil
import pytest

from foveal import LLM, EngineError
from tests.support.engines import noise, user
from tests.support.qwen import save_qwen_vl
from tests.support.ranks import (
    BOTH,
    PIPELINE,
    SMOLVLM,
    UNSPLIT,
    Yardstick,
    host_of,
    is_gone,
    listening_addresses,
    logprobs,
)
from tests.support.server import wait_until

pytestmark = pytest.mark.usefixtures("local_ray")


def actors_of(llm):
    import ray

    calls = [actor.__ray_call__.remote(lambda _: psutil.Process().pid) for actor in host_of(llm)._actors]
    return [psutil.Process(pid) for pid in ray.get(calls)]


def test_tensor_ranks_in_stages_agree_with_one_process_until_one_dies(tmp_path):
    folder = save_qwen_vl(tmp_path, "3")
    conversations = [user(noise(), "What?", noise(seed=1)), user("Hi")]
    llm = LLM(folder, distributed_executor_backend="ray", **BOTH)
    Yardstick(folder, partial(logprobs, conversations=conversations)).check(llm)
    actors = actors_of(llm)
    assert {address.removeprefix("::ffff:") for address in listening_addresses(actors)} == {"127.0.0.1"}

    actors[2].kill()
    assert "rank 2 has died" in wait_until(llm._engine._core.executor.health_error)
    wait_until(lambda: all(map(is_gone, actors)))
    with pytest.raises(EngineError, match="rank 2 has died"):
        llm.chat(user("Hi"))


@pytest.mark.real_weights
@pytest.mark.parametrize("sizes", [{"tensor_parallel_size": 3}, PIPELINE], ids=["tensor", "pipeline"])
@pytest.mark.slow
def test_smolvlm(smolvlm_yardstick, sizes):
    with LLM(SMOLVLM, distributed_executor_backend="ray", **UNSPLIT, **sizes) as llm:
        smolvlm_yardstick.check(llm)
        actors = actors_of(llm)
    wait_until(lambda: all(map(is_gone, actors)))
