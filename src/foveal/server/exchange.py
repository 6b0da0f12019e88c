"""The life of a POST: admit it, read it, answer it, and let go of all it holds when the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import TypeAlias, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from foveal.engine.aio.admission import Admission, Ticket
from foveal.errors import RequestError
from foveal.server import connections
from foveal.server.access_log import ROUTES
from foveal.server.log_record import entry
from foveal.server.protocol.json_body import count_values
from foveal.server.protocol.requests import Body
from foveal.server.protocol.wire import Events, Refusal, error_event, error_response
from foveal.server.service import Service
from foveal.server.settings import ServerSettings

_BODY_COPIES = 2  # the parsed text, and the media decoded from its base64
_SMALL_BYTES, _SMALL_VALUES = 2**24, 2**12  # of a body that is read on the event loop
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_Body = TypeVar("_Body", bound=Body)
Reply: TypeAlias = Response | Events
Handler: TypeAlias = Callable[[Service, Ticket, _Body], Awaitable[Reply]]
Answer: TypeAlias = Callable[[Ticket, bytearray, Send], Awaitable[None]]

BODIES: list[type[Body]] = []
"""Those of all routes, for the OpenAPI document."""


def post(
    router: APIRouter, path: str, body: type[_Body], reply_class: type[Response] = JSONResponse
) -> Callable[[Handler[_Body]], Handler[_Body]]:
    """FastAPI would parse a body on the event loop, so it is only told of the schema."""

    def register(handler: Handler[_Body]) -> Handler[_Body]:
        async def endpoint(request: Request) -> Response:
            service: Service = request.app.state.service
            answer = partial(_answer, request, body, handler)
            return Exchange(request, service.settings, service.llm.admission, answer)

        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}}
        router.post(
            path,
            name=handler.__name__,
            description=handler.__doc__,
            response_class=reply_class,
            responses={200: {"content": {"text/event-stream": {}} if "stream" in body.model_fields else {}}},
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )(endpoint)
        BODIES.append(body)
        ROUTES.add(path)
        return handler

    return register


class Exchange(Response):
    def __init__(
        self, request: Request, settings: ServerSettings, admission: Admission, answer: Answer
    ) -> None:
        super().__init__()
        self._request, self._settings, self._admission, self._answer = request, settings, admission, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admission, max_requests = self._admission, self._settings.max_num_queued_reqs
        try:
            self._check_headers()
            with admission.admit(max_requests) as ticket:
                entry().tally = ticket.tally
                with admission.uploading(ticket, max_requests):
                    data = await self._upload(ticket)
                await self._while_connected(
                    self._answer(ticket, data, partial(_deliver, ticket, send)), receive
                )
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error, scope["path"])(scope, receive, send)

    def _check_headers(self) -> None:
        headers = self._request.headers
        # Any site's page may post other types to a local server, without the browser asking it first.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "The header Content-Type must be application/json.")
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "The header Content-Encoding is not supported.")
        self._check_size(int(headers.get("content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise Refusal(413, f"The body exceeds the limit of {limit:,} bytes (max-body-bytes).")

    async def _upload(self, ticket: Ticket) -> bytearray:
        data, patience, pause = bytearray(), connections.PATIENCE_SECONDS, connections.SILENCE_SECONDS
        try:
            async with asyncio.timeout(patience), asyncio.timeout(pause) as silence:
                async for piece in self._request.stream():
                    silence.reschedule(ticket.loop.time() + pause)
                    self._check_size(len(data) + len(piece))
                    ticket.charge(_BODY_COPIES * len(piece))
                    data += piece
        except TimeoutError:
            limits = f"{patience:g} s to arrive, or paused for {pause:g} s"
            raise Refusal(408, f"The body took more than {limits}.") from None
        except RequestError as error:
            raise Refusal(413, str(error)) from None
        return data

    async def _while_connected(self, work: Awaitable[None], receive: Receive) -> None:
        # Once the body is in, the only message left to receive is that of the client's leaving.
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            working.cancel()
            await asyncio.wait([working])
        if not working.cancelled():
            working.result()


async def _deliver(ticket: Ticket, send: Send, message: Message) -> None:
    await send(message)
    ticket.is_delivered = message["type"] == "http.response.body" and not message.get("more_body")


async def _answer(
    request: Request, kind: type[_Body], handler: Handler[_Body], ticket: Ticket, data: bytearray, send: Send
) -> None:
    service: Service = request.app.state.service
    # The parser holds the GIL on any thread. What takes long beyond that is the number of values.
    ticket.is_small = len(data) < _SMALL_BYTES and count_values(data) < _SMALL_VALUES
    body = await ticket.read(lambda: kind.parse(_drained(data), ticket.charge))
    with answering(service, body):
        reply = await handler(service, ticket, body)
        if isinstance(reply, Response):
            await reply(request.scope, request.receive, send)
        else:
            await _stream(reply, body, request.scope["path"], send)


@contextmanager
def answering(service: Service, body: Body) -> Iterator[None]:
    """Goes around a handler: the model must be served, and an error names a field that was sent."""
    service.adapters.for_model(body.model)
    try:
        yield
    except RequestError as error:
        error.param = body.field_behind(error)
        raise


def _drained(data: bytearray) -> bytes:
    """The parser would copy a bytearray, and hold three bodies at once."""
    whole = bytes(data)
    data.clear()
    return whole


async def _stream(events: Events, body: Body, path: str, send: Send) -> None:
    """`events` has its first token by now, so media that will not decode has had its 400."""
    async with aclosing(events):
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
            last = error_event(error, path)
        await send({"type": "http.response.body", "body": last})
