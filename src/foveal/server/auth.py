"""Asks for the API key. A route is guarded unless it is listed here."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.server.protocol.wire import Refusal, error_response

_OPEN_PATHS = ("/", "/health", "/version", "/metrics", "/openapi.json")
_OPEN_FOLDER = "/page/"


def needs_key(path: str) -> bool:
    return path not in _OPEN_PATHS and not path.startswith(_OPEN_FOLDER)


class KeyGuard:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not needs_key(scope["path"]) or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            refusal = Refusal(401, "Send the API key in the header Authorization, as Bearer KEY.")
            await error_response(refusal)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        sent = _digest(token)
        return sum(hmac.compare_digest(sent, known) for known in self._digests) > 0 and (
            scheme.lower() == b"bearer"
        )


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time of a comparison does not tell the key's."""
    return hashlib.sha256(key.strip()).digest()
