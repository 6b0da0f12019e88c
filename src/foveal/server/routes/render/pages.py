"""`/render/pages`"""

import io
from typing import Annotated

import PIL.Image
from fastapi import APIRouter
from pydantic import Field

from foveal.engine.aio.admission import Ticket
from foveal.errors import MediaError
from foveal.media.cancellation import check_cancelled
from foveal.media.formats import HEAD_BYTES, IMAGE_FORMATS, require_format
from foveal.media.image import Image, open_image
from foveal.media.limits import MAX_SIDE
from foveal.media.pages import PAGED_FORMATS, SentPage, count_pages
from foveal.media.sources import open_blob
from foveal.prompt.files import check_pdf_options
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.requests import Body
from foveal.server.protocol.wire import Json, data_url, json_response
from foveal.server.service import Service

router = APIRouter(include_in_schema=False)

_MAX_PAGES = 8  # of one request
_REPLY_COPIES = 3  # the text, its JSON, and the bytes of that


class PagesBody(Body):
    prompt_fields = ("file_data",)

    file_data: Annotated[str, Field(pattern="^data:")]
    password: str | None = None
    pages: Annotated[types.Listed[types.Positive], Field(max_length=_MAX_PAGES)] = Field(default_factory=list)
    edge: Annotated[types.Positive, Field(le=MAX_SIDE)] | None = None


@post(router, "/render/pages", PagesBody)
async def render_pages(service: Service, ticket: Ticket, body: PagesBody) -> Reply:
    """Counts a file's pages, and draws some: as the model gets them, or within an `edge` to look at."""
    access = service.info.access

    def answer() -> Reply:
        check_pdf_options({"password": body.password})
        blob = open_blob(body.file_data, access, "image")
        has_pages = require_format(blob.read(HEAD_BYTES), ("PDF", *IMAGE_FORMATS)) in PAGED_FORMATS
        count, pages = count_pages(blob, body.password, access.limits) if has_pages else 1, []
        for number in body.pages:
            source = SentPage(blob, number, body.password) if has_pages else blob
            try:
                page = _drawn(open_image(source, access), body.edge)
            except MediaError as error:
                check_cancelled()
                page = {"error": str(error)}
            ticket.charge(_REPLY_COPIES * len(page.get("url", "")))
            pages.append(page)
        return json_response({"count": count, "pages": pages})

    return await ticket.run(answer, is_large=True)


def _drawn(page: Image, edge: int | None) -> Json:
    picture = PIL.Image.fromarray(page.decode())
    if edge:
        picture.thumbnail((edge, edge))
    picture.save(file := io.BytesIO(), kind := "jpeg" if edge else "png")
    return {"url": data_url(file.getvalue(), f"image/{kind}"), "notes": page.notes}
