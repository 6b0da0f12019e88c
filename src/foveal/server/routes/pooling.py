"""`/v1/embeddings` and `/pooling`"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from fastapi import APIRouter
from numpy.typing import NDArray

from foveal.engine.aio.admission import Ticket
from foveal.engine.request import Delta, Job
from foveal.errors import RequestError, at, places_in
from foveal.options.pooling import PoolingParams
from foveal.options.unknown_fields import Unsupported, instead
from foveal.prompt.inputs import Parts
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.replies import Encoding, array_of, media_field, new_id, spelt, usage
from foveal.server.protocol.requests import Body, Fields, MediaFields, TemplateFields
from foveal.server.protocol.types import Batch
from foveal.server.protocol.wire import Json
from foveal.server.service import Service, check_batch

router = APIRouter()


class Item(Fields):
    """SGLang's `text`, `image` and `video`, or llama.cpp's `content`."""

    unsupported: ClassVar = {
        **instead("Send a conversation as messages.", "role"),
        **instead("Send text, image or video, or parts in content.", "image_url", "video_url", "audio"),
    }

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
    truncated_side = "right"
    unsupported: ClassVar = {
        "task": Unsupported("Send the request to /pooling.", ("embed",)),
        "embed_dtype": Unsupported("Convert the reply's float32 values.", ("float32",)),
        "endianness": Unsupported("Convert the reply's little-endian values.", ("native", "little")),
        "padding": Unsupported("Send padded token ids as input.", (False, "do_not_pad")),
        **instead("Pool the rows that /pooling gives for each token.", "late_chunking_params"),
        **instead("Send it in the text, or as a system message.", "instruction", "prompt_name"),
        **instead("Send the request to /tokenize or /v1/chat/completions.", "tools"),
    }

    input: str | Item | types.TokenIds | Batch[str | types.TokenIds | Item] | None = None
    messages: types.Messages | None = None
    add_generation_prompt: bool = False
    dimensions: types.Positive | None = None
    use_activation: bool | None = None
    encoding_format: Encoding = "float"
    normalize: bool | None = None  # vLLM's older name for use_activation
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
    def whole(outputs: Sequence[Delta]) -> Json:
        data = [
            {"index": index, **entry(array_of(output.tensors[0])), **media_field(output)}
            for index, output in enumerate(outputs)
        ]
        head = {"id": request_id, "created": int(time.time()), "model": service.name_for(body.model)}
        return {**head, "object": "list", "data": data, "usage": usage(outputs)}

    jobs = await ticket.read(lambda: _jobs(service, body, task))
    return await service.answer(ticket, jobs, whole, encoding=body.encoding_format)


def _jobs(service: Service, body: EmbeddingBody, task: str) -> list[Job]:
    if (body.input is None) == (body.messages is None):
        raise RequestError("Send either input or messages.", "input")
    activation = body.normalize if body.use_activation is None else body.use_activation
    job = partial(
        Job,
        options=body.prompt_options(),
        lora=service.adapters.for_model(body.model),
        pooling=PoolingParams(dimensions=body.dimensions, use_activation=activation),
        task=task,
        priority=body.priority,
    )
    if body.messages is not None:
        return [job(service.chat(body.messages, body))]
    if others := body.changed() & TemplateFields.model_fields.keys():
        raise RequestError(f"{min(others)} goes with messages, not with input.", min(others))
    inputs, jobs = body.inputs(), []
    for given, place in zip(inputs, places_in("input", len(inputs)), strict=True):
        with at(place):
            jobs.append(job(_prompt(service, given), place=place))
    return jobs


def _prompt(service: Service, given: object) -> object:
    if not isinstance(given, Item):
        return {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    # SGLang shows an item to the model as a user's turn, and llama.cpp as it is.
    if given.content is None and service.info.chat_template is not None:
        return service.chat([{"role": "user", "content": given.parts()}], TemplateFields(), places=[None])
    return Parts(given.parts())
