"""`/v1/responses`, in its stateless form."""

from fastapi import APIRouter, Response

from foveal.engine.aio.admission import Ticket
from foveal.engine.request import Job
from foveal.errors import RequestError
from foveal.prompt.size_limits import check_bulk
from foveal.server.exchange import Reply, post
from foveal.server.protocol.tools import format_constraint
from foveal.server.routes.responses.body import ResponseBody
from foveal.server.routes.responses.reply import ResponseReply
from foveal.server.routes.responses.tools import Toolbox
from foveal.server.service import Service

router = APIRouter()


@post(router, "/v1/responses", ResponseBody)
async def responses(service: Service, ticket: Ticket, body: ResponseBody) -> Reply:
    """Nothing is stored, so each request carries its whole conversation."""
    job, reply = await ticket.read(lambda: _job_and_reply(service, body))
    with reply.tools.explaining(reply.params):
        answer = await service.answer(ticket, [job], reply.whole, reply.events if body.stream else None)
    return answer if isinstance(answer, Response) else reply.telling_failure(answer)


def _job_and_reply(service: Service, body: ResponseBody) -> tuple[Job, ResponseReply]:
    if body.n not in (None, 1):
        raise RequestError("n must be 1: a response holds one answer.", "n")
    toolbox = Toolbox(body.tools)
    tools = body.tool_use(toolbox, service.call_syntax)
    has_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    params = tools.sampling(
        body,
        service.info.default_params,
        format_constraint(body.response_format(), body.structure()),
        max_tokens=body.max_output_tokens,
        logprobs=body.top_logprobs if has_logprobs else None,
        **body.thought_limit(),
    )
    check_bulk(body.input, service.info.max_length)
    by_place = body.messages()
    chat = service.chat(list(by_place.values()), body, tools.definitions(), list(by_place))
    job = Job(
        chat, params, body.prompt_options(), service.adapters.for_model(body.model), priority=body.priority
    )
    return job, ResponseReply(service, body, params, tools, toolbox)
