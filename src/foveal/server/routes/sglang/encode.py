"""SGLang's `/encode`"""

from collections.abc import Sequence

from fastapi import APIRouter

from foveal.engine.admission import Ticket
from foveal.engine.jobs import Job
from foveal.errors import RequestError
from foveal.outputs import RequestOutput
from foveal.pooling_params import PoolingParams
from foveal.prompt.layout import Room
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.replies import media_field, new_id
from foveal.server.protocol.tensors import array_of, pooled
from foveal.server.protocol.wire import Json, json_response
from foveal.server.routes.sglang.prompts import PromptsBody
from foveal.server.service import Service, job_without_answer

router = APIRouter()


class EncodeBody(PromptsBody):
    dimensions: types.Positive | None = None


@post(router, "/encode", EncodeBody)
async def encode(service: Service, ticket: Ticket, body: EncodeBody) -> Reply:
    """One vector for each raw prompt. Media may come without text."""

    def reply(outputs: Sequence[RequestOutput]) -> Reply:
        results = list(map(_result, ids, outputs))
        return json_response(results if body.is_batch else results[0])

    jobs, ids = await ticket.run(lambda: (_plan(service, body), body.ids()))
    outputs = await pooled(service, ticket, jobs, new_id(""), body.leading_field, "float")
    return await ticket.run(lambda: reply(outputs))


def _plan(service: Service, body: EncodeBody) -> list[Job]:
    if body.model_fields_set.isdisjoint(body.prompt_fields):
        raise RequestError("Send text, input_ids, image_data or video_data.", "text")
    readout, jobs = service.pooler.readout(PoolingParams(dimensions=body.dimensions), "embed"), []
    for prompt in body.prompts(service):
        with prompt.named_in_errors:
            planned = service.plan_prompt(prompt.fields, body, Room(0, body.drop_oldest_media))
        jobs.append(job_without_answer(planned, readout, prompt.adapter))
    return jobs


def _result(request_id: str, output: RequestOutput) -> Json:
    about = {
        "id": request_id,
        "prompt_tokens": len(output.prompt_token_ids),
        "cached_tokens": output.num_cached_tokens,
    }
    return {"embedding": array_of(output._tensors[0]), "meta_info": about, **media_field(output)}
