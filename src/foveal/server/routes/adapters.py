"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`"""

import asyncio
from functools import partial

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from foveal.engine.aio.admission import Ticket
from foveal.errors import RequestError
from foveal.server.exchange import Reply, post
from foveal.server.protocol.requests import Body
from foveal.server.protocol.wire import Refusal
from foveal.server.service import Service

router = APIRouter()


class UnloadAdapterBody(Body):
    prompt_fields = ("lora_name",)

    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str
    load_inplace: bool = True


@post(router, "/v1/load_lora_adapter", LoadAdapterBody, PlainTextResponse)
async def load_lora_adapter(service: Service, ticket: Ticket, body: LoadAdapterBody) -> Reply:
    """Replaces an adapter of the same name, which stays if the new one cannot be read."""
    _check_allowed(service)
    adapter = await ticket.fetch(
        partial(asyncio.to_thread, service.adapters.read, body.lora_name, body.lora_path)
    )
    if not body.load_inplace and body.lora_name in service.adapters.by_name:
        raise RequestError(f"{body.lora_name!r:.200} is loaded, and load_inplace is false.", "lora_name")
    service.adapters.by_name[body.lora_name] = adapter
    return PlainTextResponse(f"Loaded {body.lora_name}.")


@post(router, "/v1/unload_lora_adapter", UnloadAdapterBody, PlainTextResponse)
async def unload_lora_adapter(service: Service, ticket: Ticket, body: UnloadAdapterBody) -> Reply:
    """Requests in progress finish with it."""
    _check_allowed(service)
    service.adapters.withdraw(body.lora_name)
    return PlainTextResponse(f"Unloaded {body.lora_name}.")


def _check_allowed(service: Service) -> None:
    if not service.settings.allow_runtime_lora_updating:
        raise Refusal(403, "Adapters are fixed unless the server has --allow-runtime-lora-updating.")
