"""`/v1/responses`, in its stateless form."""

from fastapi import APIRouter

from foveal import checks
from foveal.engine.admission import Ticket
from foveal.engine.jobs import Job
from foveal.errors import RequestError
from foveal.prompt.bulk import check_bulk
from foveal.prompt.layout import Room
from foveal.sampling_params import MAX_LOGPROBS
from foveal.server.exchange import Reply, post
from foveal.server.places import messages_known_as
from foveal.server.protocol.tools import ToolUse, format_constraint
from foveal.server.protocol.wire import json_response
from foveal.server.routes.responses.body import ResponseBody
from foveal.server.routes.responses.reply import ResponseReply
from foveal.server.service import Service, job_with_answer

router = APIRouter()


@post(router, "/v1/responses", ResponseBody)
async def responses(service: Service, ticket: Ticket, body: ResponseBody) -> Reply:
    """Nothing is stored, so each request carries its whole conversation."""
    job, tools = await ticket.run(lambda: _plan(service, body))
    reply = ResponseReply(service, body, job.params, tools)
    if body.stream:
        return reply.telling_failure(service.stream(ticket, [job], reply.id, reply.events))
    (output,) = await service.finish(ticket, [job], reply.id)
    return await ticket.run(lambda: json_response(reply.whole(output)))


def _plan(service: Service, body: ResponseBody) -> tuple[Job, ToolUse]:
    if body.n not in (None, 1):
        raise RequestError("n must be 1: a response holds one answer.", "n")
    top_logprobs, tools = checks.integer("top_logprobs", body.top_logprobs, 0, MAX_LOGPROBS), body.tool_use()
    params = service.chat_params(
        body,
        tools,
        format_constraint(body.response_format(), body.structured_outputs),
        max_tokens=body.max_output_tokens,
        logprobs=top_logprobs if top_logprobs or "message.output_text.logprobs" in body.include else None,
    )
    room = Room(params.max_tokens, body.drop_oldest_media)
    check_bulk(body.input, service.max_length)
    by_place = body.messages()
    with messages_known_as(list(by_place)):
        messages = list(by_place.values())
        planned = service.plan_chat(messages, tools.definitions(), body, body, room, body.cache_salt)
    return job_with_answer(planned, params, service.adapters.for_model(body.model)), tools
