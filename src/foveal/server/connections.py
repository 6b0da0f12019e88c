"""Ends every wait for a client, and keeps connections from taking all of the process's descriptors.

ASGI cannot see or drop a connection, so each of uvicorn's HTTP protocols is wrapped in a `Connection`.
"""

import asyncio
import json
import time
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from foveal.server.protocol.wire import Refusal, describe, error_response

PATIENCE_SECONDS = 120.0  # for a request to arrive, and for a client that has stopped reading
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
            connection.idle_since = connection.heard_at = time.monotonic()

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

    def drop_all(self) -> None:
        for connection in list(self.open):
            connection.drop()


class Connection(asyncio.Protocol):
    def __init__(self, connections: Connections, **options: Any) -> None:
        self.requests = 0  # in progress; a pipelined one may begin before the last has returned
        self.idle_since = self.heard_at = time.monotonic()
        self.awaits_body_since: float | None = None
        self._connections = connections
        self._unsent, self._read_at = 0, time.monotonic()
        self._http = AutoHTTPProtocol(**{**options, "app_state": {"connection": self}})

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.open.discard(self)
        self._http.connection_lost(exc)
        del self._http  # which refers back to this

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        self._http.resume_writing()

    def is_late(self, now: float) -> bool:
        """A late upload is left to its `Exchange`, which answers 408."""
        if (unread := self._unread_for(now)) is not None:
            return unread > PATIENCE_SECONDS
        return not self.requests and (
            now - self.heard_at > SILENCE_SECONDS or now - self.idle_since > PATIENCE_SECONDS
        )

    def wait_if_spare(self, now: float) -> float | None:
        """How long the server has waited for this client. None while a request of its is moving."""
        if (wait := self._unread_for(now)) is None:
            if not self.requests:
                return now - self.idle_since
            wait = now - (self.awaits_body_since or now)
        return wait if wait > _STALL_SECONDS else None

    def turn_away(self) -> None:
        """Its request may be on its way, so it gets a reply unless it has part of one."""
        if not (self._unsent or self._transport.is_closing()):
            body = json.dumps({"error": describe(Refusal(503, _FULL))})
            self._transport.write(
                "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
                f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()
            )
        self.drop()

    def drop(self) -> None:
        """Its request ends as if the client had left. `close` would wait for the client to read."""
        self._connections.open.discard(self)
        self._transport.abort()

    def _unread_for(self, now: float) -> float | None:
        """Since the client last took any of what waits to be sent, if anything does."""
        before, self._unsent = self._unsent, self._transport.get_write_buffer_size()
        if not before or self._unsent < before:
            self._read_at = now
        return now - self._read_at if self._unsent else None
