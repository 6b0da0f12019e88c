"""Puts the routes together, and runs them."""

import gc
import signal
import socket
from contextlib import closing

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from foveal import __version__
from foveal.notices import logger
from foveal.server.auth import KeyGuard
from foveal.server.draining import DrainingServer
from foveal.server.listening import url_of
from foveal.server.protocol.openapi import complete_document
from foveal.server.protocol.wire import Refusal, error_response
from foveal.server.routes import (
    adapters,
    chat,
    completions,
    page,
    pooling,
    responses,
    scoring,
    status,
    tokens,
)
from foveal.server.routes.sglang import encode, generate
from foveal.server.service import Service
from foveal.server.settings import ServerSettings

_ROUTE_GROUPS = (
    chat,
    completions,
    responses,
    pooling,
    scoring,
    generate,
    encode,
    tokens,
    adapters,
    status,
    page,
)


def guarded_app(settings: ServerSettings, openapi_url: str | None = "/openapi.json") -> FastAPI:
    # FastAPI's docs pages would load scripts from a CDN.
    app = FastAPI(title="foveal", version=__version__, openapi_url=openapi_url, docs_url=None, redoc_url=None)
    for kind in (HTTPException, Refusal):
        app.add_exception_handler(kind, _refuse)
    if settings.api_keys:
        app.add_middleware(KeyGuard, keys=settings.api_keys)
    app.state.settings = settings
    return app


def create_app(service: Service, *, front_has_keys: bool = False) -> FastAPI:
    """A replica asks for no key, but its document must tell of the one that its front asks for."""
    app = guarded_app(service.settings)
    app.state.service = service
    for group in _ROUTE_GROUPS:
        app.include_router(group.router)
    complete_document(app, has_keys=front_has_keys or bool(service.settings.api_keys))
    return app


def server_of(app: FastAPI, *, owns_process: bool = False) -> DrainingServer:
    return DrainingServer(app, app.state.settings, owns_process=owns_process)


def run(service: Service, listener: socket.socket) -> None:
    with closing(service):
        server = server_of(create_app(service), owns_process=True)
        announce(server, service.name, listener)
        server.run([listener])


def announce(server: uvicorn.Server, name: str, listener: socket.socket) -> None:
    """From now on, SIGTERM or Ctrl-C closes the port, and ends `server` once its requests have ended."""
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, server.handle_exit)
    gc.freeze()  # or each full collection would walk all of PyTorch while every stream waits
    logger.info("Serving %s on %s", name, url_of(listener))


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(error)
    message = f"{request.method} {request.url.path[:200]}: {error.detail}."
    response = error_response(Refusal(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
