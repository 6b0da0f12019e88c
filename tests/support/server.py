"""Starts servers on loopback for tests."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

COMMAND = [sys.executable, "-c", "from foveal.cli.main import main; main()", "serve"]


def wait_until(condition, seconds=60):
    """The limit only ends a test that would otherwise hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


@contextmanager
def server_process(model, *flags):
    """Yields the process and its base URL. A `--port` among the flags replaces the free one."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("wb") as file:
            command = [*COMMAND, str(model), "--port", "0", *map(str, flags)]
            environment = {name: value for name, value in os.environ.items() if name != "FOVEAL_API_KEY"}
            process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)

        def announcement():
            assert process.poll() is None, f"the server ended: {log.read_text()}"
            return re.search(r" on (http://\S+)\n", log.read_text())

        try:
            yield process, wait_until(announcement, 600)[1]
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            print(log.read_text(), file=sys.stderr)  # pytest shows it if the test fails


@contextmanager
def serving(model, *flags):
    """Yields the base URL of `foveal serve MODEL *flags`, in a process of its own."""
    with server_process(model, *flags) as (_, url):
        yield url


@contextmanager
def serving_here(model, settings=None, **options):
    """Yields the service and its base URL. It runs on a thread, so that a test can reach inside."""
    from foveal.server.app import create_server
    from foveal.server.listening import listen, url_of
    from foveal.server.service import Service
    from foveal.server.settings import ServerSettings

    service = Service(model, ServerSettings(**{"model_names": ("tiny",), **(settings or {})}), **options)
    with closing(service), listen("127.0.0.1", 0) as listener:
        server, url = create_server(service), url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield service, url
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
