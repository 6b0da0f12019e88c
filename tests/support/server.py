"""Starts servers on loopback for tests."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

from tests.support.processes import finished

COMMAND = [sys.executable, "-c", "from foveal.cli.main import main; main()", "serve"]


def wait_until(condition, seconds=60):
    """The limit only ends a test that would otherwise hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def save_certificate(folder):
    """As cert.pem and key.pem, for 127.0.0.1."""
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    words += " -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(words.split(), cwd=folder, check=True, capture_output=True)


def failure(*arguments):
    """The last line of a `foveal serve` that does not start."""
    status, _, lines = finished("serve", *arguments)
    assert status != 0
    assert not any("Traceback" in line for line in lines)
    return lines[-1]


@contextmanager
def server_process(model, *flags, command=COMMAND):
    """Yields the process and its base URL. A `--port` among the flags replaces the free one."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("wb") as file:
            command = [*command, str(model), "--port", "0", *map(str, flags)]
            environment = {name: value for name, value in os.environ.items() if name != "FOVEAL_API_KEY"}
            process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)

        def announcement():
            assert process.poll() is None, f"the server ended: {log.read_text()}"
            return re.search(r" on (https?://\S+)\n", log.read_text())

        process.read_log = log.read_text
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
    from foveal.server.app import create_app
    from foveal.server.draining import DrainingServer
    from foveal.server.edge import edge
    from foveal.server.listening import listen, url_of
    from foveal.server.service import Service
    from foveal.server.settings import ServerSettings

    service = Service(model, ServerSettings(**{"model_names": ("tiny",), **(settings or {})}), **options)
    with closing(service), listen("127.0.0.1", 0) as listener:
        (routes := Future()).set_result(create_app(service))
        server, url = DrainingServer(edge(routes, service.settings), service.settings), url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield service, url
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def latched(owner, name):
    """Makes calls of `owner.name` wait until the block ends. Yields the list of those that have begun."""
    original, opened, calls = getattr(owner, name), threading.Event(), []

    def wait_then_call(*arguments, **options):
        calls.append(name)
        opened.wait(60)
        return original(*arguments, **options)

    with mock.patch.object(owner, name, wait_then_call):
        try:
            yield calls
        finally:
            opened.set()


def holdings(llm):
    """What requests still own, from their upload to their pages. All are 0 when none is in progress."""
    budget, scheduler = llm.admission.budget, llm._engine._core.scheduler
    sequences = len(scheduler.running) + len(scheduler.waiting)
    outside = len(llm.admission.tickets), budget.input_bytes, budget.pixel_bytes
    return (*outside, sequences, scheduler.pages.held, scheduler.units.pinned)


class _MediaHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path in self.server.files:
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" + self.server.files[self.path])
            return
        self.server.stalled.append(self.path)
        self.rfile.read()  # until the other side hangs up
        self.server.hung_up.append(self.path)


@contextmanager
def media_host(files=None):
    """Serves `files` on loopback, and stalls on any other path."""

    class Host(ThreadingHTTPServer):
        request_queue_size = 64

    with Host(("127.0.0.1", 0), _MediaHandler) as host:
        host.files, host.stalled, host.hung_up = files or {}, [], []
        host.url = f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()
