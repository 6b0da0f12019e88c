"""`/render/markdown`"""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from foveal.engine.aio.admission import Ticket
from foveal.server.exchange import Reply, post
from foveal.server.protocol.requests import Body
from foveal.server.protocol.wire import json_response
from foveal.server.routes.render.markdown import to_html
from foveal.server.service import Service

router = APIRouter(include_in_schema=False)


class MarkdownBody(Body):
    prompt_fields = ("text",)

    text: Annotated[str, Field(max_length=2**18)]
    is_document: bool = False


@post(router, "/render/markdown", MarkdownBody)
async def render_markdown(service: Service, ticket: Ticket, body: MarkdownBody) -> Reply:
    def answer() -> Reply:
        return json_response({"html": to_html(body.text, is_document=body.is_document)})

    return await ticket.run(answer, is_large=True)  # so that a prompt never waits for it to be planned
