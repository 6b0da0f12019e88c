"""Clients that fall silent, on a server that has few descriptors or is asked to stop."""

import resource
import signal
import socket
import ssl
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from unittest import mock

import pytest

from foveal.server import connections, draining
from tests.server.client import CHAT, question, refusal, served
from tests.server.command import command_serving, notices
from tests.support.processes import before_call
from tests.support.server import latched, save_certificate, wait_until

# Its reply is far larger than the sockets' buffers.
LARGE = {"input": [[5] * 1000] * 16}, "/pooling"


def silent(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)


def rest_of(stream):
    """Until the server hangs up."""
    data = b""
    with suppress(ConnectionResetError):
        while piece := stream.recv(2**20):
            data += piece
    return data


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(draining, "_SWEEP_SECONDS", 0.02)


def test_an_unread_reply_counts_as_memory_until_its_client_is_dropped(server, impatient, monkeypatch):
    with server.connection(*LARGE) as stream:
        head = stream.recv(200)
        length = int(head.partition(b"content-length: ")[2].split()[0])
        assert server.metric("request_memory_bytes") > length > 10**7
        monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.2)
        server.wait_until_idle()
        assert len(rest_of(stream)) < length - len(head)


def test_a_reader_is_late_only_if_it_takes_nothing():
    transport = mock.Mock()
    with mock.patch.object(connections, "AutoHTTPProtocol"):
        connection = connections.Connection(connections.Connections(None, 1))
        connection.connection_made(transport)
    sizes = [9000, 8000, 7000, 7000, 7500]
    transport.get_write_buffer_size.side_effect = sizes
    times = [index * 0.6 * connections.PATIENCE_SECONDS for index in range(len(sizes))]
    assert list(map(connection.is_late, times)) == [False, False, False, False, True]


def test_a_request_that_never_arrives_times_out_and_a_slow_answer_does_not(server, impatient):
    with ExitStack() as stack:
        with latched(server.core, "_execute") as held:
            waiting = stack.enter_context(server.connection(question()))
            wait_until(lambda: held)
            mute, half = (stack.enter_context(silent(server)) for _ in range(2))
            half.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: te")
            upload = stack.enter_context(server.connection(question(), withheld=10))
            refused = stack.enter_context(server.connection(question(), "/nowhere", withheld=10))
            assert refused.recv(100).startswith(b"HTTP/1.1 404")
            refused.sendall(b" ")  # which ends uvicorn's own wait
            assert rest_of(mute) == rest_of(half) == b""
            assert rest_of(upload).startswith(b"HTTP/1.1 408")
            rest_of(refused)
        assert waiting.recv(100).startswith(b"HTTP/1.1 200")


def test_a_connection_is_kept_between_requests_for_longer_than_clients_keep_it(server, impatient):
    """httpx reuses one for 5 s, which is also when uvicorn would hang up."""
    with silent(server) as kept:
        for pause in (0, 5.5):
            time.sleep(pause)
            kept.sendall(b"HEAD /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert kept.recv(2**16).startswith(b"HTTP/1.1 200")


def test_dripping_does_not_keep_a_connection(server, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.2)

    def is_dropped():
        try:
            stream.sendall(b"a")
        except ConnectionError:
            return True

    with silent(server) as stream:
        stream.sendall(b"GET /health HTTP/1.1\r\nHost: ")
        wait_until(is_dropped, 15)


def test_stalled_uploads_take_no_place_in_the_queue(tiny_llama):
    with served(tiny_llama, {"max_num_queued_reqs": 1}) as server, ExitStack() as stack:
        uploads = []
        for _ in range(4):
            before = server.holdings()
            uploads.append(stack.enter_context(server.connection(question(), withheld=1)))
            wait_until(lambda: server.holdings() != before)  # noqa: B023
        server.ask(question())
        wait_until(lambda: not server.holdings()[0])
        with latched(server.core, "_execute") as held:
            uploads[0].sendall(b"}")
            wait_until(lambda: held)
            uploads[1].sendall(b"}")
            assert uploads[1].recv(100).startswith(b"HTTP/1.1 429")
        assert uploads[0].recv(100).startswith(b"HTTP/1.1 200")


def test_with_every_connection_busy_a_request_gets_503_and_health_answers(tiny_llama):
    with (
        mock.patch.object(draining, "connection_limit", return_value=1),
        served(tiny_llama) as server,
        ExitStack() as stack,
    ):
        with latched(server.core, "_execute") as held:
            busy = stack.enter_context(server.connection(question()))
            wait_until(lambda: held)
            assert "ulimit -n" in refusal(server.post(CHAT, json=question()), 503)["message"]
            assert server.get("/health").status_code == 200
        assert busy.recv(100).startswith(b"HTTP/1.1 200")


def limit_descriptors(count, plain):
    """`plain` leaves out uvloop, as a plain install does."""
    if plain:
        sys.modules["uvloop"] = None
    resource.setrlimit(resource.RLIMIT_NOFILE, (count // 2, count))


@pytest.mark.parametrize("plain", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_others_are_served_beside_more_stalled_clients_than_descriptors(tiny_llama, plain):
    first = partial(limit_descriptors, 256, plain)
    with command_serving(tiny_llama, first=first) as (command, client), ExitStack() as stack:
        mute = [stack.enter_context(silent(client)) for _ in range(300)]
        assert client.get("/health").status_code == 200
        client.ask(question())
        assert rest_of(mute[0]).startswith(b"HTTP/1.1 503")
        for _ in range(300):
            stack.enter_context(client.connection(question(), withheld=10))
        time.sleep(connections._STALL_SECONDS)
        wait_until(lambda: client.post(CHAT, json=question()).status_code == 200, 15)
        assert notices(command) == []


def limit_descriptors_and_wait_long():
    limit_descriptors(256, plain=False)
    connections.SILENCE_SECONDS = 600  # so that no sweep ends a connection


def test_stalled_handshakes_shut_nobody_out_and_idle_tls_does_not_delay_a_stop(tiny_llama, tmp_path):
    save_certificate(tmp_path)
    flags = "--ssl-certfile", tmp_path / "cert.pem", "--ssl-keyfile", tmp_path / "key.pem"
    first = limit_descriptors_and_wait_long
    with command_serving(tiny_llama, *flags, first=first) as (command, client), ExitStack() as stack:
        mute = [stack.enter_context(silent(client)) for _ in range(300)]
        mute[-1].sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert len(client.ask({"input": [[5] * 500]}, "/pooling")["data"][0]["data"]) == 500
        assert rest_of(mute[0]) == b""
        trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        idle = stack.enter_context(trust.wrap_socket(silent(client), server_hostname="127.0.0.1"))
        idle.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert idle.recv(1000).startswith(b"HTTP/1.1 200")
        command.send(signal.SIGTERM)
        wait_until(lambda: not command.process.is_alive(), 20)  # The event loop itself gives up after 30 s.
        assert (command.wait(), notices(command)) == (0, ["foveal: Stopping."])


def test_the_drain_drops_an_unread_reply_at_its_deadline(tiny_llama):
    with (
        command_serving(tiny_llama, "--shutdown-timeout", 0.2) as (
            command,
            client,
        ),
        client.connection(*LARGE) as stream,
    ):
        assert stream.recv(100).startswith(b"HTTP/1.1 200")
        command.send(signal.SIGTERM)
        assert command.wait() == 0
        assert notices(command)[1:] == [
            "foveal: Dropping the requests in progress (1) after 0.2 s (shutdown-timeout)."
        ]


def get_stuck():
    print("stuck", flush=True)
    threading.Event().wait()


def stick_in_a_step():
    draining._CLEAN_UP_SECONDS = 0.2
    before_call("foveal.engine.aio.engine_loop.EngineLoop._step", 1, get_stuck)


def test_a_stuck_step_does_not_keep_a_stopped_server_alive(tiny_llama):
    with (
        command_serving(tiny_llama, "--shutdown-timeout", 0, first=stick_in_a_step) as (command, client),
        client.connection(question()),
    ):
        wait_until(lambda: command.out)
        command.send(signal.SIGTERM)
        assert command.wait() == 1
        assert "Exiting without it" in command.lines[-1]
