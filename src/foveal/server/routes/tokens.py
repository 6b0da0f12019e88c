"""`/tokenize` and `/detokenize`"""

from functools import partial

from fastapi import APIRouter
from pydantic import Field

from foveal.engine.aio.admission import Ticket
from foveal.engine.request import Job
from foveal.errors import RequestError
from foveal.options import checks
from foveal.prompt.size_limits import check_characters
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.requests import Body, MediaFields, TemplateFields
from foveal.server.protocol.tools import Tools, ToolUse
from foveal.server.protocol.wire import Json, json_response
from foveal.server.service import Service

router = APIRouter()


class TokenizeBody(Body, MediaFields, TemplateFields):
    prompt_fields = ("messages", "prompt")

    prompt: str | None = None
    messages: types.Messages | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    return_token_strs: bool = False


class DetokenizeBody(Body):
    prompt_fields = ("tokens",)

    tokens: types.TokenIds


@post(router, "/tokenize", TokenizeBody)
async def tokenize(service: Service, ticket: Ticket, body: TokenizeBody) -> Reply:
    """The tokens that the model would read, with media expanded. No pixels are made."""
    if body.messages is None:
        ids = await ticket.run(lambda: _of_prompt(service, body))
    else:
        job = await ticket.read(partial(_job, service, body, body.messages))
        ids = (await service.llm.plan(ticket, job)).planned.layout.token_ids

    def answer() -> Reply:
        spelt = list(map(service.info.tokenizer.token_of, ids)) if body.return_token_strs else None
        about = {"count": len(ids), "max_model_len": service.info.max_length}
        return json_response({**about, "tokens": ids, "token_strs": spelt})

    return await ticket.run(answer)


@post(router, "/detokenize", DetokenizeBody)
async def detokenize(service: Service, ticket: Ticket, body: DetokenizeBody) -> Reply:
    def answer() -> Reply:
        ids = checks.token_ids("tokens", body.tokens, service.info.vocab_size)
        return json_response({"prompt": service.llm.get_tokenizer().decode(ids)})

    return await ticket.run(answer)


def _of_prompt(service: Service, body: TokenizeBody) -> list[int]:
    if body.prompt is None:
        raise RequestError("Send either prompt or messages.", "messages")
    if others := body.changed() & {
        "tools",
        "chat_template",
        "chat_template_kwargs",
        "truncate_prompt_tokens",
    }:
        raise RequestError(f"{min(others)} goes with messages, not with prompt.", min(others))
    check_characters(len(checks.text("prompt", body.prompt)), service.info.max_length)
    return service.llm.get_tokenizer().encode(body.prompt, body.add_special_tokens is not False)


def _job(service: Service, body: TokenizeBody, messages: list[Json]) -> Job:
    if body.prompt is not None:
        raise RequestError("Send either prompt or messages, not both.", "prompt")
    mode = "none" if body.tool_choice == "none" else "auto"  # no other choice changes the prompt
    tools = ToolUse.of(
        [tool.function for tool in body.tools], mode, None, parallel=True, syntax=service.call_syntax
    )
    return Job(service.chat(messages, body, tools.definitions()), options=body.prompt_options())
