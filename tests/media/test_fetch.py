"""Names resolve through a fake, and every connection goes to the test's own server on loopback."""

import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from foveal.errors import MediaError
from foveal.media.fetch import Network, fetch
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
    "/endless": (OK + b"\r\n", b"x" * 4096),
    "/drip-body": (OK + b"\r\n", b"x"),
    "/drip-header": (OK + b"X-Slow: ", b"x"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        path, _, query = self.path.partition("?")
        with suppress(OSError):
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


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.dialled = [], []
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


def get(server, url, *, allowed=(), size=10_000, seconds=30, resolve=ADDRESSES.__getitem__, **network):
    def connect(address, timeout):
        server.dialled.append(address)
        if address[0].endswith(".99"):
            raise ConnectionRefusedError
        return socket.create_connection(server.server_address, timeout)

    return fetch(url, allowed, ByteLimit(size, "the_cap"), seconds, Network(resolve, connect, **network))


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
        ("http://photos.test/short", "97 bytes early"),
        ("http://photos.test/short-chunk", "IncompleteRead"),
        ("http://photos.test/huge", "the_cap"),
        ("http://photos.test/endless", "the_cap"),
        ("http://photos.test/gzip", "gzip"),
        ("http://photos.test/loop", "redirects more than"),
        ("http://me:secret@photos.test/card", "password"),
        ("http://photos.test:port/card", "malformed"),
        ("http:///card", "no host"),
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
        assert get(server, "https://photos.test/card", tls=lambda: trusting) == BODY
        assert (announced, server.dialled) == (["photos.test"], [("93.184.216.34", 443)])
        assert server.requests == [("photos.test", "/card")]
        with pytest.raises(MediaError, match="Hostname mismatch"):
            get(server, "https://cdn.test/card", tls=lambda: trusting)
        with pytest.raises(MediaError, match="CERTIFICATE_VERIFY_FAILED"):
            get(server, "https://photos.test/card")


def test_an_image_is_fetched_from_loopback_only_if_that_is_allowed(server):
    url = f"http://127.0.0.1:{server.server_port}/card"
    with pytest.raises(MediaError, match="no public address"):
        open_image(url, MediaAccess())
    assert server.requests == []
    assert corners(open_image(url, MediaAccess(allowed_domains=("127.0.0.1",))).decode()) == UPRIGHT_CORNERS
