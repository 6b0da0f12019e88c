"""Asks for the API key, and gives each key caches of its own. A route is guarded unless it is listed here."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.engine.aio.admission import cache_owner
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
        if scope["method"] == "OPTIONS" or not needs_key(scope["path"]):
            await self._app(scope, receive, send)
        elif (index := self._key_in(scope)) is not None:
            # By its place, so that nothing made from a key goes to a replica.
            token = cache_owner.set(f"key {index}")
            try:
                await self._app(scope, receive, send)
            finally:
                cache_owner.reset(token)
        else:
            refusal = Refusal(
                401, "Send the API key in the header Authorization, as Bearer KEY, or in X-Api-Key."
            )
            await error_response(refusal, scope["path"])(scope, receive, send)

    def _key_in(self, scope: Scope) -> int | None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        sent = map(_digest, (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")))
        known = list(enumerate(self._digests))
        return min((i for each in sent for i, key in known if hmac.compare_digest(each, key)), default=None)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time of a comparison does not tell the key's."""
    return hashlib.sha256(key.strip()).digest()
