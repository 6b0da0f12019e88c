"""Ends every wait for a client, and keeps connections from taking all of the process's descriptors.

ASGI cannot see or drop a connection, so each of uvicorn's HTTP protocols is wrapped in a `Connection`.
That also does the TLS handshake, since uvicorn would tell it of a client only after one.
"""

import asyncio
import json
import ssl
import time
from contextlib import suppress
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from foveal.server.protocol.wire import Refusal, describe, error_response

# For a request to arrive, and for a client that has stopped reading. It outlasts the time for which clients
# and proxies keep an idle connection, since a request that crosses the server's hang-up is lost.
PATIENCE_SECONDS = 120.0
SILENCE_SECONDS = 20.0  # for a request's next byte
_STALL_SECONDS = 1.0  # after which an upload or a reader may have to make room for a new connection
_LARGE_REPLY_BYTES = 2**16  # what a transport buffers without making its writer wait
_FULL = "The server has as many connections as it can hold (ulimit -n). Try again shortly."


async def unless_full(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Goes inside the log, which `Connections` is outside of."""
    if scope["method"] == "POST" and scope["state"]["is_full"]:
        app = refusal = error_response(Refusal(503, _FULL), scope["path"])
        refusal.headers["Connection"] = "close"
    await app(scope, receive, send)


class Connections:
    """An ASGI application around `app`. Beyond `limit`, the client that has kept it waiting longest goes."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self.open: set[Connection] = set()
        self._app, self._limit = app, limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        has_body = False

        async def watched_receive() -> Message:
            nonlocal has_body
            connection.awaits_body_since = None if has_body else time.monotonic()
            message = await receive()
            connection.awaits_body_since, has_body = None, not message.get("more_body")
            return message

        async def flushed_send(message: Message) -> None:
            """A large reply stays charged to its request until it has left the process."""
            if len(message.get("body", b"")) > _LARGE_REPLY_BYTES and not message.get("more_body"):
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        connection.requests += 1
        try:
            scope["state"]["is_full"] = len(self.open) > self._limit
            await self._app(scope, watched_receive, flushed_send)
        finally:
            connection.requests -= 1
            connection.awaits_body_since = None
            connection.idle_since, connection.heard_at = time.monotonic(), None

    def add(self, new: "Connection") -> None:
        if len(self.open) >= self._limit:
            now = time.monotonic()
            waits = {each: wait for each in self.open if (wait := each.wait_if_spare(now)) is not None}
            if waits:
                max(waits, key=waits.__getitem__).turn_away()
        self.open.add(new)

    def drop_late(self) -> None:
        now = time.monotonic()
        for connection in [each for each in self.open if each.is_late(now)]:
            connection.drop()

    def drop_spent(self) -> None:
        for connection in [each for each in self.open if each.is_spent]:
            connection.drop()

    def drop_all(self) -> None:
        for connection in list(self.open):
            connection.drop()


class Connection(asyncio.Protocol):
    def __init__(self, connections: Connections, tls: ssl.SSLContext | None = None, **options: Any) -> None:
        self.requests = 0  # in progress; a pipelined one may begin before the last has returned
        self.idle_since = time.monotonic()
        self.heard_at: float | None = self.idle_since  # None from a reply until the next byte
        self.awaits_body_since: float | None = None
        self._connections, self._tls = connections, tls
        self._stream: asyncio.Transport | None = None  # of plain text, once there is one
        self._early = bytearray()  # what came with the end of the handshake
        self._unsent, self._read_at = 0, time.monotonic()
        self._options, self._http = options, asyncio.Protocol()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        if self._tls:
            self._handshake = asyncio.create_task(self._shake_hands())
        else:
            self._begin(self._transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.open.discard(self)
        self._http.connection_lost(exc)
        self._http = asyncio.Protocol()  # uvicorn's refers back to this

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        if self._stream:
            self._http.data_received(data)
        else:
            self._early += data

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        self._http.resume_writing()

    @property
    def is_spent(self) -> bool:
        """Whether all that is left of it is TLS's greeting or farewell, which a client may never answer."""
        is_open = self._stream and not self._stream.is_closing()
        return not (is_open or self.requests or self._transport.get_write_buffer_size())

    def is_late(self, now: float) -> bool:
        """A late upload is left to its `Exchange`, which answers 408."""
        if (unread := self._unread_for(now)) is not None:
            return unread > PATIENCE_SECONDS
        has_paused = self.heard_at is not None and now - self.heard_at > SILENCE_SECONDS
        return not self.requests and (has_paused or now - self.idle_since > PATIENCE_SECONDS)

    def wait_if_spare(self, now: float) -> float | None:
        """How long the server has waited for this client. None while a request of its is moving."""
        if (wait := self._unread_for(now)) is None:
            if not self.requests:
                return now - self.idle_since
            wait = now - (self.awaits_body_since or now)
        return wait if wait > _STALL_SECONDS else None

    def turn_away(self) -> None:
        """Its request may be on its way, so it gets a reply unless it has part of one."""
        if self._stream and not (self._unsent or self._stream.is_closing()):
            body = json.dumps({"error": describe(Refusal(503, _FULL))})
            self._stream.write(
                "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
                f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()
            )
        self.drop()

    def drop(self) -> None:
        """Its request ends as if the client had left. `close` would wait for the client to read."""
        self._connections.open.discard(self)
        self._transport.abort()

    async def _shake_hands(self) -> None:
        assert self._tls
        loop, stream = asyncio.get_running_loop(), None
        with suppress(OSError):
            if self in self._connections.open:
                stream = await loop.start_tls(self._transport, self, self._tls, server_side=True)
        if stream and self in self._connections.open and not self._transport.is_closing():
            self._begin(stream)
        else:
            self.drop()

    def _begin(self, stream: asyncio.Transport) -> None:
        self._stream = stream
        self._http = AutoHTTPProtocol(**{**self._options, "app_state": {"connection": self}})
        self._http.connection_made(stream)
        if self._early:
            self._http.data_received(bytes(self._early))
            self._early.clear()

    def _unread_for(self, now: float) -> float | None:
        """Since the client last took any of what waits to be sent, if anything does."""
        before, self._unsent = self._unsent, self._transport.get_write_buffer_size()
        if not before or self._unsent < before:
            self._read_at = now
        return now - self._read_at if self._unsent else None
