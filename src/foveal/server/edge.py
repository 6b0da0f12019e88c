"""What stands between the port and the routes. It needs no model, and so answers while that loads."""

import asyncio
from concurrent.futures import Future
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.server.access_log import AccessLog
from foveal.server.connections import unless_full
from foveal.server.hosts import HostGuard
from foveal.server.protocol.wire import Refusal, error_response
from foveal.server.settings import ServerSettings


def edge(routes: Future[ASGIApp], settings: ServerSettings) -> ASGIApp:
    app: ASGIApp = partial(unless_full, partial(_once_ready, routes))
    if settings.allowed_origins:  # outside the key's guard, so that a script can read a 401
        app = CORSMiddleware(
            app,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
    if prefix := settings.prefix:
        app = partial(_with_slash_after, prefix, app)
    quiet = [route.strip() for route in (settings.disable_access_log_for_endpoints or "").split(",")]
    return partial(
        _without_prefix, prefix, AccessLog(HostGuard(app, settings), settings.model_names[0], quiet)
    )


def refusing(status: int, message: str) -> ASGIApp:
    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        await error_response(Refusal(status, message), scope["path"])(scope, receive, send)

    return refuse


async def _once_ready(routes: Future[ASGIApp], scope: Scope, receive: Receive, send: Send) -> None:
    if routes.done():
        app = routes.result()
    elif scope["path"] == "/health":
        app = refusing(503, "The model is loading.")
    else:
        app = await asyncio.shield(asyncio.wrap_future(routes))
    await app(scope, receive, send)


async def _without_prefix(prefix: str, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """A proxy may have taken it off already."""
    if prefix and scope["path"].startswith(f"{prefix}/"):
        scope = {**scope, "path": scope["path"].removeprefix(prefix)}
    await app(scope, receive, send)


async def _with_slash_after(prefix: str, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """The page finds its files relative to its own address."""
    await (RedirectResponse(f"{prefix}/") if scope["path"] == prefix else app)(scope, receive, send)
