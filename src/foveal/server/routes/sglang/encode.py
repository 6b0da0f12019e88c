"""SGLang's `/encode`"""

from collections.abc import Sequence
from dataclasses import replace

from fastapi import APIRouter

from foveal.engine.aio.admission import Ticket
from foveal.engine.request import Delta, Job
from foveal.errors import RequestError
from foveal.options.pooling import PoolingParams
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.replies import array_of, media_field
from foveal.server.protocol.wire import Json
from foveal.server.routes.sglang.prompts import PromptsBody
from foveal.server.service import Service

router = APIRouter()


class EncodeBody(PromptsBody):
    truncated_side = "right"

    dimensions: types.Positive | None = None


@post(router, "/encode", EncodeBody)
async def encode(service: Service, ticket: Ticket, body: EncodeBody) -> Reply:
    """One vector for each raw prompt. Media may come without text."""

    def whole(outputs: Sequence[Delta]) -> Json | list[Json]:
        results = list(map(_result, ids, outputs))
        return results if body.is_batch else results[0]

    jobs, ids = await ticket.read(lambda: (_jobs(service, body), body.ids()))
    return await service.answer(ticket, jobs, whole)


def _jobs(service: Service, body: EncodeBody) -> list[Job]:
    if body.model_fields_set.isdisjoint(body.prompt_fields):
        raise RequestError("Send text, input_ids, image_data or video_data.", "text")
    pooling = PoolingParams(dimensions=body.dimensions)
    return [replace(job, pooling=pooling, task="embed") for job in body.jobs(service)]


def _result(request_id: str, output: Delta) -> Json:
    about = {
        "id": request_id,
        "prompt_tokens": len(output.prompt_token_ids),
        "cached_tokens": output.num_cached_tokens,
    }
    return {"embedding": array_of(output.tensors[0]), "meta_info": about, **media_field(output)}
