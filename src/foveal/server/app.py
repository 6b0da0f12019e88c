"""Puts the routes together, and runs them."""

import gc
import signal
import socket
from contextlib import closing

import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from foveal import __version__
from foveal.notices import logger
from foveal.server.exchange import BODIES
from foveal.server.keys import KeyGuard
from foveal.server.listening import url_of
from foveal.server.routes import (
    adapters,
    chat,
    completions,
    page,
    pooling,
    responses,
    sglang,
    sglang_encode,
    status,
    tokens,
)
from foveal.server.service import Service
from foveal.server.wire import Refusal, error_response

_ROUTE_GROUPS = (chat, completions, responses, pooling, sglang, sglang_encode, tokens, adapters, status, page)


def create_server(service: Service) -> uvicorn.Server:
    # FastAPI's docs pages would load scripts from a CDN.
    app = FastAPI(title="foveal", version=__version__, docs_url=None, redoc_url=None)
    app.state.service = service
    for group in _ROUTE_GROUPS:
        app.include_router(group.router)
    for kind in (HTTPException, Refusal):
        app.add_exception_handler(kind, _refuse)
    if service.settings.api_keys:
        app.add_middleware(KeyGuard, keys=service.settings.api_keys)
    _, schemas = models_json_schema(
        [(body, "validation") for body in BODIES], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_level="warning", access_log=False, server_header=False
    )
    return uvicorn.Server(config)


def run(service: Service, listener: socket.socket) -> None:
    """On SIGTERM or Ctrl-C it takes no new connections, and returns when the last request has its answer."""
    with closing(service):
        server = create_server(service)
        # uvicorn raises the signal again once it has drained, which by default would look like a kill.
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, server.handle_exit)
        gc.freeze()  # or each full collection would walk all of PyTorch while every stream waits
        logger.info("Serving %s on %s", service.name, url_of(listener))
        server.run([listener])


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(error)
    message = f"{request.method} {request.url.path[:200]}: {error.detail}."
    response = error_response(Refusal(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
