"""How replies, events and errors are spelt."""

import base64
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, TypeAlias

import numpy as np
from fastapi import Response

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


def _plain(value: object) -> object:
    """A row at a time, since other threads can run only while the encoder is calling this."""
    if isinstance(value, Logprob):
        return {**vars(value), "logprob": max(LOWEST_LOGPROB, value.logprob)}
    if not isinstance(value, np.ndarray):
        raise TypeError(f"A {type(value).__name__} has no form in JSON.")
    if value.ndim > 1:
        return list(value)
    is_finite = np.isfinite(value)
    return (
        value.tolist()
        if is_finite.all()
        else np.where(is_finite, value.astype(object), np.array(None)).tolist()
    )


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
    return f"{heading}data: {_encode(payload)}\n\n".encode()


def event_with_lists(payload: Json) -> bytes:
    """Its dicts may have a `GrowingList` as a value."""
    return "".join(["data: ", *_pieces(payload), "\n\n"]).encode()


def _pieces(value: object) -> list[str]:
    if isinstance(value, GrowingList):
        return ["[", *value.pieces, "]"]
    if not (isinstance(value, dict) and value):
        return [_encode(value)]
    pieces: list[str] = []
    for name, entry in value.items():
        pieces += ["," if pieces else "{", _encode(name), ":", *_pieces(entry)]
    return [*pieces, "}"]


def data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def json_response(payload: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(payload), status, headers, "application/json")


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
