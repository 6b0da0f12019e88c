"""Puts the routes together."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache, partial
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from foveal.server.auth import KeyGuard
from foveal.server.openapi import document_of
from foveal.server.protocol.wire import Refusal, error_response
from foveal.server.routes import (
    adapters,
    chat,
    completions,
    convert,
    messages,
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
    messages,
    pooling,
    scoring,
    convert,
    generate,
    encode,
    tokens,
    adapters,
    status,
    page,
)


def guarded_app(settings: ServerSettings, openapi_url: str | None = "/openapi.json") -> FastAPI:
    # FastAPI's docs pages would load scripts from a CDN.
    app = FastAPI(
        title="foveal",
        version=metadata.version("foveal"),
        openapi_url=openapi_url,
        docs_url=None,
        redoc_url=None,
    )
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
    has_keys = front_has_keys or bool(service.settings.api_keys)
    # It is made when it is first asked for, as that takes a tenth of a second.
    app.openapi = cache(partial(document_of, app, service.settings.prefix, has_keys=has_keys))  # type: ignore[method-assign]
    return app


@contextmanager
def loaded(model: str, settings: ServerSettings, options: Mapping[str, Any]) -> Iterator[FastAPI]:
    with closing(Service(model, settings, **options)) as service:
        yield create_app(service)


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(error, request.url.path)
    message = f"{request.method} {request.url.path[:200]}: {error.detail}."
    response = error_response(Refusal(error.status_code, message), request.url.path)
    response.headers.update(error.headers or {})
    return response
