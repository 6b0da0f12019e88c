"""`/render/markdown` and `/render/doctags`"""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from foveal.engine.aio.admission import Ticket
from foveal.errors import RequestError
from foveal.parsers import doctags
from foveal.server.exchange import Reply, post
from foveal.server.protocol.requests import Body
from foveal.server.protocol.wire import Refusal, json_response
from foveal.server.routes.render.markdown import to_html
from foveal.server.service import Service

router = APIRouter(include_in_schema=False)

_MAX_TAGS = 8192  # as many as a page has tokens
_MAX_CELLS = 2**14  # of a page's tables, once their rows are of one length


class MarkdownBody(Body):
    prompt_fields = ("text",)

    text: Annotated[str, Field(max_length=2**18)]


class DocTagsBody(Body):
    prompt_fields = ("text",)

    text: Annotated[str, Field(max_length=2**16)]


@post(router, "/render/markdown", MarkdownBody)
async def render_markdown(service: Service, ticket: Ticket, body: MarkdownBody) -> Reply:
    # As large work, so that a prompt never waits for it to be planned.
    return await ticket.run(lambda: json_response({"html": to_html(body.text)}), is_large=True)


@post(router, "/render/doctags", DocTagsBody)
async def render_doctags(service: Service, ticket: Ticket, body: DocTagsBody) -> Reply:
    """Takes one page, which may be unfinished. A document model's answer without tags is kept as it is."""

    def answer() -> Reply:
        markdown, problem = _converted(body.text) if doctags.has_elements(body.text) else (body.text, None)
        return json_response({"markdown": markdown, "html": to_html(markdown), "problem": problem})

    return await ticket.run(answer, is_large=True)


def _converted(text: str) -> tuple[str, str | None]:
    text = doctags.finished(text)
    _check_size(text)
    try:
        from foveal.parsers.docling import LAYERS, read_page
    except ImportError:
        advice = "pip install 'foveal[documents]'"
        raise Refusal(501, f"To show DocTags as Markdown, the server needs docling-core: {advice}.") from None
    page, problem = read_page(text, lambda: None)
    return page.export_to_markdown(included_content_layers=LAYERS, image_placeholder="[Picture]"), problem


def _check_size(text: str) -> None:
    """docling-core cannot be interrupted, so its work is bounded beforehand."""
    tables = [table.split("<nl>") for table in text.split("</otsl>")]
    cells = sum(len(rows) * max(row.count("cel>") + row.count("hed>") for row in rows) for rows in tables)
    if text.count("<") > _MAX_TAGS or cells > _MAX_CELLS:
        raise RequestError("The text has more tags or table cells than fit on a page.")
