"""`/v1/embeddings` and `/pooling`"""

import time
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter
from numpy.typing import NDArray

from foveal.engine.admission import Ticket
from foveal.engine.jobs import Job
from foveal.errors import RequestError, naming
from foveal.outputs import RequestOutput
from foveal.pooling_params import PoolingParams
from foveal.prompt.layout import Room
from foveal.prompt.planner import Planned
from foveal.server.exchange import Reply, post
from foveal.server.places import messages_known_as
from foveal.server.protocol import types
from foveal.server.protocol.replies import media_field, new_id, usage
from foveal.server.protocol.requests import Body, Fields, MediaFields, TemplateFields
from foveal.server.protocol.tensors import Encoding, array_of, pooled, spelt
from foveal.server.protocol.types import Batch
from foveal.server.protocol.wire import Json, json_response
from foveal.server.service import Service, check_batch, job_without_answer

router = APIRouter()


class Item(Fields):
    """SGLang's `text`, `image` and `video`, or llama.cpp's `content`."""

    text: str | None = None
    image: str | None = None
    video: str | None = None
    content: str | types.Parts | None = None

    def parts(self) -> list[str | Json]:
        if self.content is None:
            media = [{kind: url} for kind, url in (("image", self.image), ("video", self.video)) if url]
            parts: list[str | Json] = [*media, *([self.text] if self.text else [])]
        elif self.model_fields_set != {"content"}:
            raise RequestError("An item has either content, or text, image and video.", "input")
        else:
            parts = [self.content] if isinstance(self.content, str) else self.content
        if not any(parts):
            raise RequestError("An item needs text, an image or a video.", "input")
        return parts


class EmbeddingBody(Body, MediaFields, TemplateFields):
    prompt_fields = ("input", "messages")

    input: str | Item | types.TokenIds | Batch[str | types.TokenIds | Item] | None = None
    messages: types.Messages | None = None
    add_generation_prompt: bool = False
    dimensions: types.Positive | None = None
    use_activation: bool | None = None
    encoding_format: Encoding = "float"
    cache_salt: types.Salt | None = None
    user: str | None = None

    def inputs(self) -> Sequence[object]:
        given = self.input
        is_many = isinstance(given, list) and not (given and isinstance(given[0], int))
        each: Sequence[object] = given if isinstance(given, list) and is_many else [given]
        check_batch(len(each), "input")
        return each


class PoolingBody(EmbeddingBody):
    task: str = "token_embed"


@post(router, "/v1/embeddings", EmbeddingBody)
async def embeddings(service: Service, ticket: Ticket, body: EmbeddingBody) -> Reply:
    """One vector for each input, or for the conversation."""

    def entry(array: NDArray[Any]) -> Json:
        return {"object": "embedding", "embedding": spelt(array, body.encoding_format)}

    return await _answer(service, ticket, body, "embed", new_id("embd-"), entry)


@post(router, "/pooling", PoolingBody)
async def pooling(service: Service, ticket: Ticket, body: PoolingBody) -> Reply:
    """Every token's hidden state, or what the task makes of them: an embedding, or a head's output."""

    def entry(array: NDArray[Any]) -> Json:
        data = spelt(array, body.encoding_format)
        return {"object": "pooling", "data": data, "shape": array.shape, "dtype": array.dtype.name}

    return await _answer(service, ticket, body, body.task, new_id("pool-"), entry)


async def _answer(
    service: Service,
    ticket: Ticket,
    body: EmbeddingBody,
    task: str,
    request_id: str,
    entry: Callable[[NDArray[Any]], Json],
) -> Reply:
    def reply(outputs: Sequence[RequestOutput]) -> Reply:
        data = [
            {"index": index, **entry(array_of(output._tensors[0])), **media_field(output)}
            for index, output in enumerate(outputs)
        ]
        head = {"id": request_id, "created": int(time.time()), "model": service.name_for(body.model)}
        return json_response({**head, "object": "list", "data": data, "usage": usage(outputs)})

    jobs = await ticket.run(lambda: _plan(service, body, task))
    outputs = await pooled(service, ticket, jobs, request_id, "input", body.encoding_format)
    return await ticket.run(lambda: reply(outputs))


def _plan(service: Service, body: EmbeddingBody, task: str) -> list[Job]:
    if (body.input is None) == (body.messages is None):
        raise RequestError("Send either input or messages.", "input")
    params = PoolingParams(dimensions=body.dimensions, use_activation=body.use_activation)
    readout, adapter = service.pooler.readout(params, task), service.adapters.for_model(body.model)
    room = Room(0, body.drop_oldest_media)
    if body.messages is not None:
        plans = [service.plan_chat(body.messages, (), body, body, room, body.cache_salt)]
    elif others := body.model_fields_set & TemplateFields.model_fields.keys():
        raise RequestError(f"{min(others)} goes with messages, not with input.", min(others))
    else:
        inputs, plans = body.inputs(), []
        for index, given in enumerate(inputs):
            with naming("input", index, among=len(inputs)):
                plans.append(_plan_input(service, body, given, room))
    return [job_without_answer(planned, readout, adapter) for planned in plans]


def _plan_input(service: Service, body: EmbeddingBody, given: object, room: Room) -> Planned:
    if not isinstance(given, Item):
        key = "prompt" if isinstance(given, str) else "prompt_token_ids"
        return service.plan_prompt({key: given, "cache_salt": body.cache_salt}, body, room)
    # SGLang shows an item to the model as a user's turn, and llama.cpp as it is.
    if given.content is None and service.planner.settings.chat_template is not None:
        turn = [{"role": "user", "content": given.parts()}]
        with messages_known_as([None]):
            return service.plan_chat(turn, (), TemplateFields(), body, room, body.cache_salt)
    return service.plan_parts(given.parts(), body, room, body.cache_salt)
