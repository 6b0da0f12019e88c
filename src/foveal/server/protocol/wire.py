"""How replies, events and errors are spelt."""

import base64
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeAlias

import numpy as np
from fastapi import Response
from pydantic_core import to_json

from foveal.core.outputs import Logprob
from foveal.errors import FovealError, OverloadedError, RequestError
from foveal.media.errors import excerpt
from foveal.server.log_record import note_failure
from foveal.utils.notices import logger
from foveal.utils.shortages import shortage_behind

Json: TypeAlias = dict[str, Any]
Events: TypeAlias = AsyncGenerator[bytes, None]
DONE = b"data: [DONE]\n\n"
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class _NeedsPiecesError(Exception):
    """A value holds an array or a `GrowingList`, which only `_pieces` can spell."""


def _plain(value: object) -> object:
    if isinstance(value, Logprob):
        return {**vars(value), "logprob": max(LOWEST_LOGPROB, value.logprob)}
    if isinstance(value, np.ndarray | GrowingList):
        raise _NeedsPiecesError
    raise TypeError(f"A {type(value).__name__} has no form in JSON.")


# In ASCII, since some clients split a stream at every line separator that Unicode has.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_plain).encode


class GrowingList:
    """For a list that each event of a stream repeats, so that an entry is spelt only once."""

    def __init__(self, entries: Sequence[object] = ()) -> None:
        self.pieces: list[str] = []
        self.extend(entries)

    def extend(self, entries: Sequence[object]) -> None:
        if entries:
            self.pieces.append("," * bool(self.pieces) + _encode(entries)[1:-1])


class Refusal(FovealError):
    """A request is turned away with a status other than 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


def event(payload: Json, name: str | None = None) -> bytes:
    heading = f"event: {name}\n" if name else ""
    return "".join([heading, "data: ", *_pieces(payload), "\n\n"]).encode()


def _pieces(value: Any) -> list[str]:
    """An array goes a row at a time, so that other threads can run in between."""
    if isinstance(value, GrowingList):
        return ["[", *value.pieces, "]"]
    if isinstance(value, np.ndarray) and (value.ndim < 2 or not value.size):
        # This spells floats eight times as fast as the standard library does.
        return [to_json(value.tolist(), inf_nan_mode="null").decode()]
    with suppress(_NeedsPiecesError):
        return [_encode(value)]
    pieces: list[str] = []
    if isinstance(value, dict):
        for name, entry in value.items():
            pieces += ["," if pieces else "{", _encode(name), ":", *_pieces(entry)]
        return [*pieces, "}"]
    for entry in value:
        pieces += ["," if pieces else "[", *_pieces(entry)]
    return [*pieces, "]"]


def data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def json_response(payload: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response("".join(_pieces(payload)), status, headers, "application/json")


def describe(error: Exception) -> Json:
    message, param = str(error), getattr(error, "param", None)
    if isinstance(error, Refusal):
        status = error.status
    elif lacking := shortage_behind(error):
        logger.warning("A request failed for lack of %s: %s", lacking, excerpt(message or repr(error), 300))
        status, message, param = 503, f"The server has run out of {lacking}. Try again shortly.", None
    elif isinstance(error, FovealError):
        status = (
            400 if isinstance(error, RequestError) else 429 if isinstance(error, OverloadedError) else 500
        )
    else:
        logger.error("A request failed.", exc_info=error)
        status, message = 500, "The server failed; its log has the cause."
    note_failure(error, status, message)
    kind = HTTPStatus(status).phrase.title().replace(" ", "").removesuffix("Error") + "Error"
    return {"message": message, "type": kind, "param": param, "code": status}


def error_response(error: Exception, path: str) -> Response:
    body = _error_body(error, path)
    return json_response(body, body["error"]["code"], _ERROR_HEADERS.get(body["error"]["code"]))


def error_event(error: Exception, path: str) -> bytes:
    body = _error_body(error, path)
    return event(body, body.get("type"))


def _error_body(error: Exception, path: str) -> Json:
    described = describe(error)
    if not path.startswith(ANTHROPIC_PATH):
        return {"error": described}
    kind = _ANTHROPIC_ERRORS.get(
        status := described["code"], "api_error" if status >= 500 else "invalid_request_error"
    )
    return {"type": "error", "error": {**described, "type": kind}}
