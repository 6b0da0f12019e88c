"""Decoders' processes: a file costs only itself."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context
from pathlib import Path

import numpy as np
import psutil
import pytest

from foveal import MediaError
from foveal.engine.aio.admission import Admission
from foveal.media import children
from foveal.media.blobs import FileBlob, MemoryBlob
from foveal.media.cancellation import is_cancelled
from foveal.media.limits import MediaLimits
from foveal.utils.shortages import shortage_behind
from tests.media import in_child
from tests.media.documents import text_pdf

BLOB = MemoryBlob(b"one file")


def call(function, *arguments, blob=BLOB, **limits):
    return children.call_in_child(function, blob, *arguments, limits=MediaLimits(**limits), work="the work")


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def at_work(folder):
    return [int(path.name) for path in folder.glob("[0-9]*")]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def held(folder, blobs):
    with ThreadPoolExecutor(len(blobs)) as threads:
        calls = [threads.submit(call, in_child.hold, folder, blob=blob) for blob in blobs]
        try:
            yield
        finally:
            (folder / "go").touch()
    assert [each.result() for each in calls] == [None] * len(blobs)


@pytest.fixture
def two_children(monkeypatch):
    monkeypatch.setattr(children, "_MOST_CHILDREN", 2)


def test_a_child_reads_bytes_and_files_alike(tmp_path):
    data = np.random.default_rng(0).bytes(300_000)
    (tmp_path / "a").write_bytes(data)
    for blob in (MemoryBlob(data), FileBlob(tmp_path / "a")):
        assert call(in_child.part, 70_000, 100, blob=blob) == data[70_000:70_100]
        assert call(in_child.part, 5, -1, blob=blob) == data[5:]
        assert call(in_child.part, 10**6, 1, blob=blob) == b""


def test_a_child_is_used_again_and_has_no_torch():
    assert call(in_child.pid) == call(in_child.pid) != os.getpid()
    assert "torch" not in call(in_child.modules)


def test_errors_come_back_and_cost_no_child():
    before = call(in_child.pid)
    with pytest.raises(MediaError, match=r"^not this one$") as caught:
        call(in_child.refuse)
    assert (caught.value.param, caught.value.limit) == ("pages", "max_pages")
    with pytest.raises(RuntimeError, match="KeyError: 'lost'"):
        call(in_child.break_down)
    assert call(in_child.pid) == before


def test_a_lack_of_memory_is_still_known_as_one():
    with pytest.raises(MediaError) as caught:
        call(in_child.lack_memory)
    assert shortage_behind(caught.value) == "memory"


def test_streams_wait_for_none_and_one_that_is_left_gives_its_child_back(monkeypatch):
    def stream():
        return children.stream_from_child(in_child.pids, BLOB, limits=MediaLimits(), work="the work")

    children._open_pool.close()
    monkeypatch.setattr(children, "_MOST_CHILDREN", 1)
    streams = stream(), stream()
    first, second = map(next, streams)
    assert (first != second, next(streams[0])) == (True, first)
    for each in streams:
        each.close()
    assert (has_ended(first), next(stream())) == (True, second)


def test_a_crash_costs_only_its_call():
    with pytest.raises(MediaError, match=r"the work crashed the decoder \(Abort"):
        call(in_child.crash)
    os.kill(idle := call(in_child.pid), signal.SIGKILL)
    until(lambda: has_ended(idle) and psutil.Process(idle).num_threads() == 1)
    assert call(in_child.part, 0, 3) == b"one"


def test_work_that_is_late_is_ended(tmp_path):
    child = call(in_child.pid)
    with pytest.raises(MediaError, match=r"the work took more than 0.1 s \(decode_seconds\)"):
        call(in_child.hold, tmp_path, decode_seconds=0.1)
    assert has_ended(child)


def test_work_that_is_cancelled_is_ended(tmp_path):
    def cancelled_once_begun():
        is_cancelled.set(lambda: bool(at_work(tmp_path)))
        call(in_child.hold, tmp_path)

    with pytest.raises(MediaError, match="cancelled"):
        Context().run(cancelled_once_begun)
    assert has_ended(*at_work(tmp_path))


def test_a_slow_file_leaves_children_for_others(tmp_path, two_children):
    with held(tmp_path, [BLOB] * 3):
        until(lambda: at_work(tmp_path))
        assert call(in_child.part, 0, 5, blob=MemoryBlob(b"other file")) == b"other"
        assert len(at_work(tmp_path)) == 1


def test_waiting_for_a_child_counts_against_no_deadline(tmp_path, two_children):
    async def request():
        admission = Admission(2**20, MediaLimits(decode_seconds=0.5, fetch_seconds=0.01))
        with admission.admit() as ticket:
            asyncio.get_running_loop().call_later(1, (tmp_path / "go").touch)
            return await ticket.run(lambda: call(in_child.part, 0, 3, decode_seconds=0.5))

    with held(tmp_path, [BLOB]):
        until(lambda: at_work(tmp_path))
        assert asyncio.run(request()) == b"one"


SCRIPT = """
import os, sys
from pathlib import Path
from foveal.media.blobs import MemoryBlob
from foveal.media.children import call_in_child
from foveal.media.limits import MediaLimits
from foveal.media.pages import pages_of
from tests.media import in_child

def call(*task):
    return call_in_child(task[0], MemoryBlob(b""), *task[1:], limits=MediaLimits(), work="")

folder = Path(sys.argv[1])
print(len(pages_of(folder / "a.pdf")), flush=True)
first = call(in_child.pid)
if not (fork := os.fork()):
    sys.exit(call(in_child.pid) == first)
print(os.waitpid(fork, 0)[1], call(in_child.pid) == first, flush=True)
if not os.fork():  # It keeps the line to the child open.
    sys.stdin.read()
    os._exit(0)
call(in_child.hold, folder)
"""


def test_a_script_needs_no_guard_and_its_children_outlast_a_fork_but_not_itself(tmp_path):
    (tmp_path / "a.pdf").write_bytes(text_pdf("One", "Two"))
    (tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(Path.cwd())!r})\n{SCRIPT}")
    command = [sys.executable, tmp_path / "script.py", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert [script.stdout.readline() for _ in range(2)] == ["2\n", "0 True\n"]
            [child] = until(lambda: at_work(tmp_path))
        finally:
            script.kill()
        until(lambda: has_ended(child))
