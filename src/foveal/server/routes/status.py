"""What the server is, and how it is doing."""

from importlib import metadata

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from foveal.server.access_log import counts_in
from foveal.server.protocol.wire import Json, Refusal, json_response
from foveal.server.service import Service

router = APIRouter()


@router.head("/health", include_in_schema=False)
@router.get("/health", response_class=Response)
async def health(request: Request) -> Response:
    """200 while the engine is idle or making progress, and 503 with the cause otherwise."""
    if health_error := _service(request).llm.health_error():
        raise Refusal(503, health_error)
    return Response()


@router.get("/version")
async def version() -> Response:
    return json_response({"version": metadata.version("foveal")})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """In Prometheus's text form."""
    registry = _service(request).llm.metrics.registry
    return Response(generate_latest(registry) + counts_in(request.scope), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/models")
async def models(request: Request) -> Response:
    service = _service(request)
    cards = [_card(service, name) for name in (*service.settings.model_names, *service.adapters.by_name)]
    return json_response({"object": "list", "data": cards})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    service = _service(request)
    service.adapters.for_model(name)
    return json_response(_card(service, name or service.name))


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "foveal",
        "parent": None if name in service.settings.model_names else service.name,
        "max_model_len": service.info.max_length,
        "max_body_bytes": service.settings.max_body_bytes,
        "max_pages": service.info.access.limits.max_pages,
        "input_modalities": ["text", *service.info.modalities],
        "document_prompt": service.info.document_format and service.info.document_format.prompt,
    }
