"""Downloads over HTTP(S), from checked addresses only, within a size and a total time."""

import http.client
import io
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from urllib.parse import quote, urljoin, urlsplit

import certifi

from foveal.errors import MediaError
from foveal.media.addresses import Resolver, permitted_addresses
from foveal.media.errors import excerpt
from foveal.media.limits import ByteLimit
from foveal.media.scope import current_scope

Connector = Callable[[tuple[str, int], float], socket.socket]
"""From a numeric address with its port, and a timeout, to a connected socket."""

MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}
_URL_PUNCTUATION = "%/?:@!$&'()*+,;=[]"
_HEADERS = {"User-Agent": "foveal", "Accept": "*/*", "Connection": "close"}


def _system_resolver(host: str) -> list[str]:
    try:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


@cache
def _system_tls() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # Slim containers have no store of their own.
    return context


@dataclass(frozen=True)
class Network:
    """Everything that a download touches outside the process."""

    resolve: Resolver = _system_resolver
    connect: Connector = socket.create_connection
    tls: Callable[[], ssl.SSLContext] = _system_tls


@dataclass(frozen=True)
class _Target:
    scheme: str
    host: str
    port: int
    path: str


def fetch(
    url: str, allowed_domains: Sequence[str], limit: ByteLimit, seconds: float, network: Network | None = None
) -> bytes:
    download = _Download(allowed_domains, time.monotonic() + seconds, network or Network())
    for _ in range(MAX_REDIRECTS + 1):
        target = _parse(url)
        try:
            with download.request(target) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    body = _read_body(response, limit)
                    download.seconds_left()  # A connection cut at the deadline looks like a body's end.
                    return body
                # The parser read the header as Latin-1; this restores the bytes that were sent.
                location = quote(response.headers["Location"], _URL_PUNCTUATION + "#", "latin-1")
                url = urljoin(url, location)
        except MediaError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            late = time.monotonic() >= download.deadline
            cause = f"it took more than {seconds:g} s (fetch_seconds)" if late else excerpt(error)
            # Only the host is named: the rest of a URL often holds a signature.
            raise MediaError(f"cannot download from {excerpt(target.host)}: {cause}") from error
    raise MediaError(f"the URL redirects more than {MAX_REDIRECTS} times")


def _parse(url: str) -> _Target:
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        path = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), _URL_PUNCTUATION)
    except ValueError:
        raise MediaError("the URL is malformed") from None
    if parts.scheme not in _PORTS:
        raise MediaError(f"only http and https are fetched, not {excerpt(parts.scheme)}")
    if not host:
        raise MediaError("the URL has no host")
    if parts.username is not None:
        raise MediaError("a user name or password in a URL is not supported")
    return _Target(parts.scheme, host, _PORTS[parts.scheme] if port is None else port, path)


def _read_body(response: http.client.HTTPResponse, limit: ByteLimit) -> bytes:
    if response.status != 200:
        raise http.client.HTTPException(f"the server answered {response.status}")
    if (encoding := response.headers.get("Content-Encoding", "identity")).lower() != "identity":
        raise http.client.HTTPException(f"the server sent the unrequested content encoding {encoding}")
    limit.check(response.length or 0)
    body = io.BytesIO()
    while block := response.read1(2**18):
        limit.check(body.tell() + len(block))
        current_scope().charge(len(block))
        body.write(block)
    if response.length:
        raise http.client.HTTPException(f"the connection closed {response.length:,} bytes early")
    return body.getvalue()


@dataclass(frozen=True)
class _Download:
    allowed_domains: Sequence[str]
    deadline: float
    network: Network

    def seconds_left(self) -> float:
        current_scope().check()
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    @contextmanager
    def request(self, target: _Target) -> Iterator[http.client.HTTPResponse]:
        addresses = permitted_addresses(target.host, self.allowed_domains, self._resolve)
        with ExitStack() as stack:
            stream = stack.enter_context(self._connect(addresses, target.port))
            stack.enter_context(self._cut_at_deadline(stream))
            if target.scheme == "https":
                secured = self.network.tls().wrap_socket(stream, server_hostname=target.host)
                stream = stack.enter_context(secured)
            connection = http.client.HTTPConnection(target.host, target.port)
            connection.default_port = _PORTS[target.scheme]  # Left out of the Host header.
            connection.sock = stream  # Given a socket, it never resolves the name itself.
            connection.request("GET", target.path, headers=_HEADERS)
            yield stack.enter_context(connection.getresponse())

    def _resolve(self, host: str) -> Sequence[str]:
        """The system's resolver takes no timeout, so it runs in a thread that can be left behind."""
        answer: Future[Sequence[str]] = Future()

        def look_up() -> None:
            try:
                answer.set_result(self.network.resolve(host))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=look_up, daemon=True).start()
        return answer.result(self.seconds_left())

    def _connect(self, addresses: Sequence[str], port: int) -> socket.socket:
        for tried, address in enumerate(addresses[:-1]):
            # A silent address may use only its share of the time.
            with suppress(OSError):
                return self.network.connect((address, port), self.seconds_left() / (len(addresses) - tried))
        return self.network.connect((addresses[-1], port), self.seconds_left())

    @contextmanager
    def _cut_at_deadline(self, stream: socket.socket) -> Iterator[None]:
        """A socket's timeout starts afresh with each byte, so it cannot stop a server that drips."""
        stream.settimeout(self.seconds_left())
        with stream.dup() as handle:  # TLS takes the original over.

            def cut() -> None:
                with suppress(OSError):
                    handle.shutdown(socket.SHUT_RDWR)

            timer = threading.Timer(self.seconds_left(), cut)
            timer.daemon = True
            timer.start()
            try:
                with current_scope().interrupted_by(cut):
                    yield
            finally:
                timer.cancel()
                timer.join()
