"""Names resolve through a fake, and every connection goes to the test's own server on loopback."""

import asyncio
import logging
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

import httpx
import pytest

from foveal.errors import MediaError
from foveal.media import fetch as fetch_module
from foveal.media.downloads import Downloads
from foveal.media.fetch import fetch
from foveal.media.image import open_image
from foveal.media.limits import ByteLimit
from foveal.media.sources import MediaAccess
from tests.support.media_fixtures import UPRIGHT_CORNERS, card, corners, image_bytes

BODY = image_bytes(card())
OK = b"HTTP/1.1 200 OK\r\n"
ADDRESSES = {"photos.test": ["93.184.216.34"], "cdn.test": ["93.184.216.35"], "intranet.test": ["10.0.0.1"]}
REPLIES = {
    "/card": OK + b"Content-Length: %d\r\n\r\n" % len(BODY) + BODY,
    "/chunked": OK + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % len(BODY) + BODY + b"\r\n0\r\n\r\n",
    "/unsized": OK + b"\r\n" + BODY,
    "/short": OK + b"Content-Length: 100\r\n\r\nabc",
    "/short-chunk": OK + b"Transfer-Encoding: chunked\r\n\r\nff\r\nabc",
    "/huge": OK + b"Content-Length: 999999999999\r\n\r\n",
    "/gzip": OK + b"Content-Encoding: gzip\r\n\r\nabc",
    "/loop": b"HTTP/1.1 302 Found\r\nLocation: /loop\r\n\r\n",
}
NEVER_ENDING = {
    "/endless": (OK + b"\r\n\xff\xd8\xff", b"x" * 4096),
    "/radio": (OK + b"\r\n", b"x" * 4096),
    "/camera": (OK + b"Content-Type: multipart/x-mixed-replace; boundary=a\r\n\r\n", b"x"),
    "/broadcast": (OK + b"\r\n", b"G".ljust(188, b"\0") * 8),
    "/drip-body": (OK + b"\r\n", b"x"),
    "/drip-header": (OK + b"X-Slow: ", b"x"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        path, _, query = self.path.partition("?")
        try:
            if path == "/redirect":
                self.wfile.write(f"HTTP/1.1 302 Found\r\nLocation: {unquote(query)}\r\n\r\n".encode())
            elif path in NEVER_ENDING:
                start, block = NEVER_ENDING[path]
                self.wfile.write(start)
                while True:
                    self.wfile.write(block)
                    time.sleep(0.01)
            else:
                self.wfile.write(REPLIES.get(path, b"HTTP/1.1 404 Not Found\r\n\r\n"))
        except OSError:
            self.server.hung_up.set()


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.dialled, server.hung_up = [], [], threading.Event()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


@contextmanager
def routed_to(server, resolve=ADDRESSES.__getitem__):
    """Addresses that end in .99 refuse, and those that end in .98 are silent."""
    send = httpx.AsyncHTTPTransport.handle_async_request

    async def reroute(transport, request):
        url = request.url
        server.dialled.append((url.host, url.port or {"http": 80, "https": 443}[url.scheme]))
        if url.host.endswith(".99"):
            raise httpx.ConnectError("refused")
        if url.host.endswith(".98"):
            server.patience = request.extensions["timeout"]["connect"]
            raise httpx.ConnectTimeout("silent")
        request.url = url.copy_with(host="127.0.0.1", port=server.server_port)
        return await send(transport, request)

    with (
        mock.patch.object(httpx.AsyncHTTPTransport, "handle_async_request", reroute),
        mock.patch.object(fetch_module, "_resolve", resolve),
    ):
        yield


def download(url, *, allowed=(), size=10_000, seconds=30, **options):
    return fetch(url, allowed, ByteLimit(size, "the_cap"), seconds, **options)


def get(server, url, *, resolve=ADDRESSES.__getitem__, **options):
    with routed_to(server, resolve):
        return asyncio.run(download(url, **options))


@pytest.mark.parametrize("path", ["/card", "/chunked", "/unsized"])
def test_a_body_may_fill_the_cap_but_not_pass_it(server, path):
    assert get(server, f"http://photos.test{path}", size=len(BODY)) == BODY
    with pytest.raises(MediaError, match="the_cap"):
        get(server, f"http://photos.test{path}", size=len(BODY) - 1)


def test_the_checked_address_is_the_one_dialled(server):
    answers = iter([["93.184.216.99", "93.184.216.34"], ["10.0.0.1"]])
    assert get(server, "http://photos.test:8080/card?a=%2F é#top", resolve=lambda host: next(answers)) == BODY
    assert server.dialled == [("93.184.216.99", 8080), ("93.184.216.34", 8080)]
    assert server.requests == [("photos.test:8080", "/card?a=%2F%20%C3%A9")]


def test_a_silent_address_gets_only_its_share_of_the_time(server):
    addresses = ["93.184.216.98", "2606:2800:220:1::1"]
    assert get(server, "http://photos.test/card", seconds=30, resolve=lambda host: addresses) == BODY
    assert 0 < server.patience <= 15
    assert [address for address, _ in server.dialled] == addresses


def test_host_and_path_are_sent_as_written(server):
    with pytest.raises(MediaError, match="404"):
        get(server, "http://[2606:2800:220:1::1]/a/../b//c", resolve=lambda host: [host])
    assert server.requests == [("[2606:2800:220:1::1]", "/a/../b//c")]


def test_no_url_is_logged_and_no_proxy_is_used(server, caplog, monkeypatch):
    with serving() as proxy, caplog.at_level(logging.INFO):
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "")
        assert get(server, "http://photos.test/card?secret") == BODY
    assert proxy.requests == []
    assert "secret" not in caplog.text


def test_bytes_are_charged_and_a_refusal_passes_through(server):
    charges = []
    assert get(server, "http://photos.test/chunked", charge=charges.append) == BODY
    assert sum(charges) == len(BODY)
    with pytest.raises(ValueError, match=r"^no room$"):
        get(server, "http://photos.test/endless", charge=mock.Mock(side_effect=ValueError("no room")))
    assert server.hung_up.wait(30)


def test_what_may_never_end_is_given_up_as_soon_as_that_shows(server, monkeypatch):
    assert set(get(server, "http://photos.test/radio")) == set(b"x")  # which is then refused by its format
    monkeypatch.setattr("foveal.media.fetch._STREAM_SECONDS", 0)
    with pytest.raises(MediaError, match="it is a live stream"):
        get(server, "http://photos.test/broadcast")


def test_cancelling_hangs_up(server):
    async def cancel_at_the_first_byte():
        task = asyncio.create_task(download("http://photos.test/drip-body", charge=lambda _: task.cancel()))
        await asyncio.wait([task])
        assert task.cancelled()
        assert server.hung_up.wait(30)

    with routed_to(server):
        asyncio.run(cancel_at_the_first_byte())


def test_redirects_are_followed(server):
    assert get(server, "http://photos.test/redirect?http://cdn.test/redirect?/card") == BODY
    assert [host for host, _ in server.requests] == ["photos.test", "cdn.test", "cdn.test"]


@pytest.mark.parametrize(
    ("target", "allowed", "cause"),
    [
        ("http://intranet.test/card", (), "no public address"),
        ("http://cdn.test/card", ("photos.test",), "not among the allowed"),
        ("file:///card.png", (), "only http and https"),
    ],
)
def test_each_redirect_is_checked_before_dialling(server, target, allowed, cause):
    with pytest.raises(MediaError, match=cause):
        get(server, f"http://photos.test/redirect?{target}", allowed=allowed)
    assert server.dialled == [("93.184.216.34", 80)]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://photos.test/missing?signature=secret", "answered 404"),
        ("http://photos.test/short", "received 3 bytes, expected 100"),
        ("http://photos.test/short-chunk", "incomplete chunked read"),
        ("http://photos.test/huge", "the_cap"),
        ("http://photos.test/endless", "the_cap"),
        ("http://photos.test/camera", "it is a live stream"),
        ("http://photos.test/gzip", "gzip"),
        ("http://photos.test/loop", "redirects more than"),
        ("http://me:secret@photos.test/card", "password"),
        ("http://photos.test:port/card", "malformed"),
        ("http://photos.test:0/card", "malformed"),
        ("http://photos.test\0/card", "malformed"),
        ("http://photos.test/redirect?http://%5Bsecret", "malformed"),
        ("http:///card", "no host"),
        pytest.param("http://" + "".join(map(chr, range(0x4E00, 0x5000))), "host name", id="long host"),
        pytest.param("http://photos.test/" + "a" * 70_000, "65,536 characters", id="long path"),
    ],
)
def test_failures_name_their_cause_and_keep_secrets(server, url, cause):
    with pytest.raises(MediaError, match=cause) as caught:
        get(server, url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("path", ["/drip-body", "/drip-header"])
def test_a_dripping_server_meets_the_deadline(server, path):
    with pytest.raises(MediaError, match="fetch_seconds"):
        get(server, f"http://photos.test{path}", seconds=0.1)


def test_a_stalled_resolver_meets_the_deadline(server):
    release = threading.Event()
    with pytest.raises(MediaError, match="fetch_seconds"):
        get(server, "http://photos.test/card", seconds=0.05, resolve=lambda host: release.wait())
    release.set()


def test_stalled_look_ups_hold_up_no_other(server):
    release = threading.Event()

    def resolve(host):
        return ADDRESSES[host] if host == "photos.test" or release.wait(60) else []

    async def overtake():
        stalled = [asyncio.create_task(download("http://intranet.test/card")) for _ in range(40)]
        assert await asyncio.create_task(download("http://photos.test/card")) == BODY
        assert not any(task.done() for task in stalled)

    with routed_to(server, resolve):
        try:
            asyncio.run(overtake())
        finally:
            release.set()


def test_tls_checks_the_name_although_an_address_is_dialled(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs the openssl command")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = ["-subj", "/CN=photos.test", "-addext", "subjectAltName=DNS:photos.test"]
    subprocess.run(command.split() + names, cwd=tmp_path, check=True, capture_output=True)
    tls, announced = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    tls.sni_callback = lambda connection, name, context: announced.append(name)
    trusting = ssl.create_default_context(cafile=tmp_path / "cert")

    with serving(tls) as server:
        with mock.patch.object(fetch_module, "_tls", return_value=trusting):
            assert get(server, "https://photos.test/card") == BODY
            assert (announced, server.dialled) == (["photos.test"], [("93.184.216.34", 443)])
            assert server.requests == [("photos.test", "/card")]
            with pytest.raises(MediaError, match="Hostname mismatch"):
                get(server, "https://cdn.test/card")
        with pytest.raises(MediaError, match="CERTIFICATE_VERIFY_FAILED"):
            get(server, "https://photos.test/card")


def test_an_image_is_fetched_from_loopback_only_if_that_is_allowed(server):
    url = f"http://127.0.0.1:{server.server_port}/card"

    def fetched(access):
        downloads = Downloads(access)
        source = downloads.without_urls(url, "image", ())
        asyncio.run(downloads.fetch())
        return open_image(source, access)

    with pytest.raises(MediaError, match="no public address"):
        fetched(MediaAccess())
    assert server.requests == []
    assert corners(fetched(MediaAccess(allowed_domains=("127.0.0.1",))).decode()) == UPRIGHT_CORNERS
