import os
import signal
from itertools import islice

import pytest

from foveal import ConfigError
from tests.support.batch import answers, save_requests
from tests.support.server import wait_until

pytestmark = pytest.mark.usefixtures("local_ray")


def replica_ids():
    """In the tests' own Ray."""
    from ray._private.state import actors

    alive = (actor for actor in actors().values() if actor["State"] == "ALIVE")
    return sorted(actor["Pid"] for actor in alive if "_Replica" in actor["ActorClassName"])


@pytest.mark.slow
def test_every_row_appears_once_though_a_replica_is_killed(job, output, tmp_path):
    source = save_requests(tmp_path / "in.jsonl", 150)
    list(job(source, tmp_path / "alone.jsonl"))
    list(islice(job(source), 5))  # a job begun in one process resumes on several
    running = job(source, data_parallel_size=2, max_num_seqs=2)
    list(islice(running, 10))
    wait_until(lambda: len(replica_ids()) == 2, 600)
    victim = replica_ids()[0]
    os.kill(victim, signal.SIGSTOP)  # so that it is sure to die with rows in its hands
    try:
        assert len(list(islice(running, 60))) == 60
    finally:
        os.kill(victim, signal.SIGKILL)
    assert len(list(running)) == 75
    assert answers(output) == answers(tmp_path / "alone.jsonl")
    wait_until(lambda: not replica_ids())


@pytest.mark.slow
def test_a_replica_that_cannot_start_gives_its_reason(job, tmp_path, local_ray):
    source = save_requests(tmp_path / "in.jsonl", 3)
    with pytest.raises(ConfigError, match=r"^max_model_len=1000000 exceeds"):
        list(job(source, ray_address=local_ray, max_model_len=10**6))
    assert list(tmp_path.iterdir()) == [source]
    wait_until(lambda: not replica_ids())
