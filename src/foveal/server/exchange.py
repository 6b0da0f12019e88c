"""The life of a POST: admit it, read it, answer it, and let go of all it holds when the client leaves."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Generic, TypeAlias, TypeVar

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from foveal.engine.intake import Ticket
from foveal.errors import RequestError
from foveal.server.bodies import Body
from foveal.server.service import Service
from foveal.server.wire import Events, Refusal, describe, error_response, event

PATIENCE_SECONDS = 120.0  # for an upload, and for a client that has stopped reading
_BODY_COPIES = 2  # the parsed text, and the media decoded from its base64
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_Body = TypeVar("_Body", bound=Body)
Reply: TypeAlias = Response | Events
Handler: TypeAlias = Callable[[Service, Ticket, _Body], Awaitable[Reply]]

BODIES: list[type[Body]] = []
"""Those of all routes, for the OpenAPI document."""


def post(router: APIRouter, path: str, body: type[_Body]) -> Callable[[Handler[_Body]], Handler[_Body]]:
    """FastAPI would parse a body on the event loop, so it is only told of the schema."""

    def register(handler: Handler[_Body]) -> Handler[_Body]:
        async def endpoint(request: Request) -> Response:
            return _Exchange(request, body, handler)

        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}}
        router.post(
            path,
            name=handler.__name__,
            description=handler.__doc__,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )(endpoint)
        BODIES.append(body)
        return handler

    return register


class _Exchange(Response, Generic[_Body]):
    def __init__(self, request: Request, body: type[_Body], handler: Handler[_Body]) -> None:
        super().__init__()
        self._request, self._body, self._handler = request, body, handler
        self._service: Service = request.app.state.service
        self._sending_since: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_headers()
            with self._service.admit() as ticket:
                data = await self._upload(ticket)
                await self._while_connected(self._answer(ticket, data, send), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(scope, receive, send)

    def _check_headers(self) -> None:
        headers = self._request.headers
        # Any site's page may post other types to a local server, without the browser asking it first.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "The header Content-Type must be application/json.")
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "The header Content-Encoding is not supported.")
        self._check_size(int(headers.get("content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > (limit := self._service.settings.max_body_bytes):
            raise Refusal(413, f"The body exceeds the limit of {limit:,} bytes (max-body-bytes).")

    async def _upload(self, ticket: Ticket) -> bytearray:
        data = bytearray()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for piece in self._request.stream():
                    self._check_size(len(data) + len(piece))
                    ticket.charge(_BODY_COPIES * len(piece))
                    data += piece
        except TimeoutError:
            raise Refusal(408, f"The body took more than {PATIENCE_SECONDS:g} s to arrive.") from None
        except RequestError as error:
            raise Refusal(413, str(error)) from None
        return data

    async def _while_connected(self, work: Awaitable[None], receive: Receive) -> None:
        # Once the body is in, the only message left to receive is that of the client's leaving.
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
        try:
            while not (working.done() or leaving.done() or self._is_unread()):
                await asyncio.wait(
                    [working, leaving], timeout=PATIENCE_SECONDS / 4, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            leaving.cancel()
            working.cancel()
            await asyncio.wait([working])
        if not working.cancelled():
            working.result()

    def _is_unread(self) -> bool:
        return self._sending_since is not None and time.monotonic() - self._sending_since > PATIENCE_SECONDS

    async def _answer(self, ticket: Ticket, data: bytearray, send: Send) -> None:
        async def watched_send(message: Message) -> None:
            self._sending_since = time.monotonic()
            await send(message)
            self._sending_since = None

        body = await ticket.run(lambda: self._body.parse(data))
        data.clear()
        self._service.check_model(body.model)
        try:
            reply = await self._handler(self._service, ticket, body)
            if isinstance(reply, Response):
                await reply(self._request.scope, self._request.receive, watched_send)
            else:
                await _stream(reply, body, watched_send)
        except RequestError as error:
            error.param = body.field_behind(error)
            raise


async def _stream(events: Events, body: Body, send: Send) -> None:
    async with aclosing(events):
        # The status waits for the first token, so that media that will not decode still gets its 400.
        first = await anext(events)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        last = b""
        try:
            async for data in events:
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        except Exception as error:
            if isinstance(error, RequestError):  # such as a later prompt of a batch that will not decode
                error.param = body.field_behind(error)
            last = event({"error": describe(error)})
        await send({"type": "http.response.body", "body": last})
