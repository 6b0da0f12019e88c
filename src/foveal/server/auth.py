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
        self._digests = [_digest(os.fsencode(key)) for key in keys if key.strip()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A browser sends its preflight without the key, and no route takes that method.
        if scope["method"] == "OPTIONS" or not needs_key(scope["path"]) or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            refusal = Refusal(
                401, "Send the API key in the header Authorization, as Bearer KEY, or in X-Api-Key."
            )
            await error_response(refusal, scope["path"])(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        sent = map(_digest, (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")))
        return sum(hmac.compare_digest(each, known) for each in sent for known in self._digests) > 0


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time of a comparison does not tell the key's."""
    return hashlib.sha256(key.strip()).digest()
