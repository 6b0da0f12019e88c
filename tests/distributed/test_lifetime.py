"""However an engine ends, its requests hear of it and its ranks end too."""

import asyncio
import gc
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from foveal import LLM, AsyncLLM, ConfigError, EngineError
from foveal.distributed.local import LocalProcesses
from tests.support.engines import greedy, ledger, noise, user
from tests.support.ranks import BOTH, PIPELINE, TENSOR, host_of, is_gone, listening_addresses, processes_of
from tests.support.server import wait_until

pytestmark = pytest.mark.usefixtures("_forked_launchers")

SCRIPT = """
import sys
from foveal import LLM

def head(prompt):
    return prompt.hidden_states

try:
    LLM(sys.argv[1], tensor_parallel_size=2, heads={"mine": head})
except ValueError as error:
    print(error)
llm = LLM(sys.argv[1], tensor_parallel_size=2)
print(llm.generate("Hi")[0].finished, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("way", ["close", "collection"])
def test_ranks_listen_on_loopback_only_and_go_with_the_engine(tiny_llama, way):
    gc.disable()
    try:
        llm = LLM(tiny_llama, **TENSOR)
        llm.generate("Hi")
        processes, folder = processes_of(llm), Path(host_of(llm)._folder)
        assert (len(processes), listening_addresses(processes)) == (3, {"127.0.0.1"})
        if way == "close":
            llm.close()
        else:
            del llm
        assert all(map(is_gone, processes))
        assert not folder.exists()
    finally:
        gc.enable()


@pytest.mark.parametrize("victim", [0, 3])
def test_a_death_with_images_queued_fails_every_request(tiny_smolvlm, victim):
    async def read(llm, seed):
        return [output async for output in llm.chat(user(noise(seed=seed)), greedy(800))]

    async def main():
        async with AsyncLLM(tiny_smolvlm, max_num_seqs=2, **BOTH) as llm:
            processes, scheduler = processes_of(llm), llm._engine._core.scheduler
            folder = Path(host_of(llm)._folder)
            assert folder.is_dir()
            readers = [asyncio.create_task(read(llm, seed)) for seed in range(4)]
            await asyncio.to_thread(wait_until, lambda: scheduler.running and scheduler.waiting)
            assert llm._loop.health_error() is None
            processes[1 + victim].kill()
            errors = await asyncio.gather(*readers, read(llm, 9), return_exceptions=True)
            assert [type(error) for error in errors] == [EngineError] * 5
            assert f"rank {victim} " in llm._loop.health_error()
            wait_until(lambda: all(map(is_gone, processes)))
            assert not folder.exists()
            assert ledger(llm) == (0, 0, 0)

    asyncio.run(main())


def test_a_death_is_noticed_while_the_engine_idles(tiny_llama):
    llm = LLM(tiny_llama, **PIPELINE)
    processes = processes_of(llm)
    processes[2].kill()
    wait_until(llm._engine._core.executor.health_error)
    wait_until(lambda: all(map(is_gone, processes)))
    with pytest.raises(EngineError, match="rank 1 was killed by signal 9"):
        llm.generate("Hi")


def test_a_refusal_leaves_no_rank(tiny_llama, monkeypatch):
    launchers, placements = [], LocalProcesses.placements

    def note_launcher(host):
        launchers.append(psutil.Process(host._launcher.pid))
        return placements(host)

    monkeypatch.setattr(LocalProcesses, "placements", note_launcher)
    with pytest.raises(ConfigError):
        LLM(tiny_llama, tensor_parallel_size=3)
    assert list(map(is_gone, launchers)) == [True]


def test_a_script_needs_no_main_guard_and_leaves_nothing_when_it_is_killed(tiny_llama, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tiny_llama]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline().startswith("heads['mine'] cannot be imported by the ranks")
            assert script.stdout.readline() == "True\n"
            processes = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.kill()
    assert len(processes) == 3
    wait_until(lambda: all(map(is_gone, processes)))
