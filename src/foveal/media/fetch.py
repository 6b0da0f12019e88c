"""Downloads over HTTP(S), from checked addresses only, within a size and a total time.

It calls httpx's transport, and not its client, which would log URLs, use the environment's proxies,
decompress bodies and follow redirects unchecked.
"""

import asyncio
import io
import os
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

import certifi

from foveal.errors import MediaError
from foveal.media.addresses import permitted_addresses
from foveal.media.errors import excerpt
from foveal.media.formats import HEAD_BYTES, MEDIA_FORMATS, format_of
from foveal.media.limits import ByteLimit, beyond

if TYPE_CHECKING:
    import httpx

MAX_REDIRECTS = 5
# Characters. URLs are parsed on the event loop, and encoding a host name is quadratic in its length.
_MAX_URL_LENGTH, _MAX_HOST_LENGTH = 65_536, 254
_STREAM_SECONDS = 5.0  # after which MPEG-TS of no stated length is taken for a broadcast
_ENDLESS = "it is a live stream, and no file. Send a recording, or use foveal watch"
_PORTS = {"http": 80, "https": 443}
_URL_PUNCTUATION = "%/?:@!$&'()*+,;=[]"
_HEADERS = {"User-Agent": "foveal", "Accept": "*/*", "Accept-Encoding": "identity", "Connection": "close"}


class _Target(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"


async def fetch(
    url: str,
    allowed_domains: Sequence[str],
    limit: ByteLimit,
    seconds: float,
    *,
    charge: Callable[[int], None] = lambda _: None,
) -> bytes:
    """`charge` hears of bytes before they are kept, and raises to refuse them."""
    import httpx  # takes 0.1 s, which a program that reads no URL need not pay

    target, end = _parse(url), asyncio.get_running_loop().time() + seconds
    try:
        async with asyncio.timeout_at(end) as deadline, httpx.AsyncHTTPTransport(_tls()) as transport:
            for _ in range(MAX_REDIRECTS + 1):
                async with aclosing(await _get(transport, target, allowed_domains, end)) as response:
                    if not response.has_redirect_location:
                        return await _read_body(response, limit, charge)
                    location = next(v for name, v in response.headers.raw if name.lower() == b"location")
                here = f"{target.scheme}://{target.authority}{target.path}"
                target = _parse(quote(location, _URL_PUNCTUATION + "#"), here)
    except (httpx.HTTPError, ssl.SSLError, TimeoutError) as error:
        # Only the host is named: the rest of a URL often holds a signature.
        failed = f"cannot download from {excerpt(target.host)}"
        if deadline.expired():
            raise beyond("fetch_seconds", f"{failed}: it took more than {seconds:g} s") from error
        raise MediaError(f"{failed}: {excerpt(error) or 'the connection was lost'}") from error
    raise MediaError(f"the URL redirects more than {MAX_REDIRECTS} times")


def _parse(url: str, base: str = "") -> _Target:
    """Not `httpx.URL`, which rewrites a path, and so breaks its signature."""
    if len(url) > _MAX_URL_LENGTH:
        raise MediaError(f"the URL has more than {_MAX_URL_LENGTH:,} characters; send the file itself")
    try:
        parts = urlsplit(urljoin(base, url))
        if len(parts.hostname or "") > _MAX_HOST_LENGTH:
            raise MediaError("the URL's host name is longer than any can be")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        path = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), _URL_PUNCTUATION)
    except MediaError:  # which is a ValueError too
        raise
    except ValueError:
        raise MediaError("the URL is malformed") from None
    if parts.scheme not in _PORTS:
        raise MediaError(f"only http and https are fetched, not {excerpt(parts.scheme)}")
    if not host:
        raise MediaError("the URL has no host")
    if port == 0 or not host.isprintable():
        raise MediaError("the URL is malformed")
    if parts.username is not None:
        raise MediaError("a user name or password in a URL is not supported")
    return _Target(parts.scheme, host, port or _PORTS[parts.scheme], path)


async def _get(
    transport: "httpx.AsyncHTTPTransport", target: _Target, allowed_domains: Sequence[str], end: float
) -> "httpx.Response":
    """Connects to a checked address by its number. The name goes only into the header and to TLS."""
    import httpx

    async def send(address: str, patience: float | None) -> httpx.Response:
        url = httpx.URL(scheme=target.scheme, host=address, port=target.port)
        headers = {"Host": target.authority, **_HEADERS}
        extensions = {"target": target.path, "sni_hostname": target.host, "timeout": {"connect": patience}}
        return await transport.handle_async_request(
            httpx.Request("GET", url, headers=headers, extensions=extensions)
        )

    loop = asyncio.get_running_loop()
    addresses = await loop.run_in_executor(
        _resolvers(os.getpid()), permitted_addresses, target.host, allowed_domains, _resolve
    )
    for tried, address in enumerate(addresses[:-1]):
        # A silent address may use only its share of the time.
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await send(address, (end - loop.time()) / (len(addresses) - tried))
    return await send(addresses[-1], None)


async def _read_body(response: "httpx.Response", limit: ByteLimit, charge: Callable[[int], None]) -> bytes:
    import httpx

    if response.status_code != 200:
        raise httpx.HTTPError(f"the server answered {response.status_code}")
    if (encoding := response.headers.get("Content-Encoding", "identity")).lower() != "identity":
        raise httpx.HTTPError(f"the server sent the unrequested content encoding {encoding}")
    if response.headers.get("Content-Type", "").lower().startswith("multipart/x-mixed-replace"):
        raise httpx.HTTPError(_ENDLESS)
    limit.check(size := int(response.headers.get("Content-Length", 0)))
    body, head, began = io.BytesIO(), b"", time.monotonic()
    async for block in response.aiter_raw():
        limit.check(body.tell() + len(block))
        charge(len(block))
        body.write(block)
        head += block[: HEAD_BYTES - len(head)]
        if not size and len(head) == HEAD_BYTES:
            if (kind := format_of(head)) not in (*MEDIA_FORMATS, "PDF"):
                break  # it may never end, and this is enough to refuse it by
            if kind == "MPEG-TS" and time.monotonic() - began > _STREAM_SECONDS:
                raise httpx.HTTPError(_ENDLESS)
    return body.getvalue()


@cache
def _resolvers(_process: int) -> ThreadPoolExecutor:
    """The system's resolver blocks and cannot be cancelled, so slow names would fill asyncio's own pool.

    Each process has its own, since a forked child has none of the threads.
    """
    return ThreadPoolExecutor(256, "foveal-resolve")


def _resolve(host: str) -> list[str]:
    try:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        # Some resolvers report a lack of descriptors as another error. Opening a socket raises the true one.
        socket.socket().close()
        if isinstance(error, socket.gaierror):
            return []
        raise
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


@cache
def _tls() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # Slim containers have no store of their own.
    return context
