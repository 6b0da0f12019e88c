"""The real command, in processes that are forked from one that has done the imports."""

import io
import multiprocessing
import os
import pkgutil
import resource
import signal
import sys
import tempfile
import threading
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from foveal.cli.main import main

_PRELOADED = [
    "foveal.batch.job",
    "foveal.cli.commands",
    "foveal.cli.local_model",
    "foveal.server.app",
    "pytest",
]
INTERRUPTED = -signal.SIGINT


def fork_server():
    """A process has only one, so all tests must ask for the same imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_PRELOADED, "foveal.distributed.local", __name__])
    return context


class Command:
    def __init__(self, process, folder):
        self.process, self._folder = process, folder

    @property
    def out(self):
        return (self._folder / "out").read_text()

    @property
    def lines(self):
        """Of its standard error, so far."""
        return (self._folder / "err").read_text().splitlines()

    def send(self, number):
        os.kill(self.process.pid, number)

    def wait(self):
        """Gives the exit status. The limit only ends a test that would otherwise hang."""
        self.process.join(60)
        assert not self.process.is_alive(), self.lines
        return self.process.exitcode


@contextmanager
def started(*arguments, first=None, environment=None, typed=""):
    """`foveal *arguments`. The process calls `first`, which must pickle, before the command begins."""
    context = fork_server()
    with tempfile.TemporaryDirectory() as name:
        for stream in ("out", "err"):
            Path(name, stream).touch()
        process = context.Process(target=_live, args=(arguments, name, first, environment or {}, typed))
        process.start()
        try:
            yield Command(process, Path(name))
        finally:
            process.kill()
            process.join()


def finished(*arguments, **options):
    """The exit status, the standard output, and the lines of the standard error."""
    with started(*arguments, **options) as command:
        return command.wait(), command.out, command.lines


def _live(arguments, folder, first, environment, typed):
    for descriptor, stream in enumerate(("out", "err"), 1):
        os.dup2(os.open(Path(folder, stream), os.O_WRONLY), descriptor)
    sys.argv, sys.stdin = ["foveal", *map(str, arguments)], io.StringIO(typed)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # tests that run in the background ignore it
    os.environ.update(environment)
    if first:
        first()
    main()


def before_call(target, number, action):
    """Does `action` before that call, counted from 1, of the function with the dotted name `target`."""
    path, _, name = target.rpartition(".")
    owner, calls = pkgutil.resolve_name(path), count(1)
    original = getattr(owner, name)

    def wrapper(*arguments, **options):
        if next(calls) == number:
            action()
        return original(*arguments, **options)

    setattr(owner, name, wrapper)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def press_ctrl_c_in_a_finaliser():
    type("Garbage", (), {"__del__": lambda _: signal.raise_signal(signal.SIGINT)})()
    _wait_for_a_postponed_signal()


def press_ctrl_c_in_the_scheduler():
    """While a sequence holds pages, and is not yet running."""
    before_call("foveal.scheduler.fair_queue.FairQueue.start", 1, press_ctrl_c)


def _wait_for_a_postponed_signal():
    """Or a tiny model could finish first."""
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join()


def press_ctrl_c_under_code_that_fails():
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        raise RuntimeError("cut short")


def limit_file_size(size):
    """Cuts a write short, as a full disk does."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def limit_address_space(spare):
    """As `ulimit -v` does."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))
