"""Anthropic's `/v1/messages`, and its count of tokens."""

from fastapi import APIRouter

from foveal.engine.aio.admission import Ticket
from foveal.engine.request import Job
from foveal.errors import RequestError
from foveal.prompt.inputs import Chat
from foveal.prompt.size_limits import check_bulk
from foveal.server.exchange import Reply, post
from foveal.server.protocol.tools import ToolUse, format_constraint
from foveal.server.protocol.wire import ANTHROPIC_PATH, json_response
from foveal.server.routes.messages.blocks import conversation, show_references
from foveal.server.routes.messages.body import CountBody, MessagesBody
from foveal.server.routes.messages.reply import MessageReply
from foveal.server.service import Service

router = APIRouter()


@post(router, ANTHROPIC_PATH, MessagesBody)
async def messages(service: Service, ticket: Ticket, body: MessagesBody) -> Reply:
    """Answers a conversation in Anthropic's form."""
    job, reply = await ticket.read(lambda: _job_and_reply(service, body))
    with reply.tools.explaining(reply.params):
        return await service.answer(ticket, [job], reply.whole, reply.events if body.stream else None)


@post(router, f"{ANTHROPIC_PATH}/count_tokens", CountBody)
async def count_tokens(service: Service, ticket: Ticket, body: CountBody) -> Reply:
    """The tokens that the model would read, with media expanded. No pixels are made."""
    chat = await ticket.read(lambda: _chat(service, body, body.tool_use(service.call_syntax)))
    request = await service.llm.plan(ticket, Job(chat, options=body.prompt_options()))
    return json_response({"input_tokens": len(request.planned.layout.token_ids)})


def _chat(service: Service, body: CountBody, tools: ToolUse) -> Chat:
    check_bulk([body.system, body.messages], service.info.max_length)
    places, turns = conversation(body.system, body.messages)
    # The answer goes on from its text.
    if turns and turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]:
        body = body.model_copy(update={"continue_final_message": True, "add_generation_prompt": False})
    definitions = show_references(turns, tools.definitions(), body.deferred_tools())
    return service.chat(turns, body, definitions, places)


def _job_and_reply(service: Service, body: MessagesBody) -> tuple[Job, MessageReply]:
    if body.n not in (None, 1):
        raise RequestError("n must be 1: a message is one answer.", "n")
    tools, stops = body.tool_use(service.call_syntax), body.stop_sequences
    if stops and "stop" in body.model_fields_set:
        raise RequestError("Send either stop_sequences or stop, not both.", "stop")
    params = tools.sampling(
        body,
        service.info.default_params,
        format_constraint(body.response_format(), body.structure()),
        max_tokens=body.max_tokens,
        **({"stop": stops} if stops else {}),
        **body.thought_limit(),
    )
    adapter = service.adapters.for_model(body.model)
    job = Job(_chat(service, body, tools), params, body.prompt_options(), adapter, priority=body.priority)
    return job, MessageReply(service, body, params, tools)
