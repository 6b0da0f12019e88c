"""`/render/pages`"""

import base64
import io
from typing import Annotated

import PIL.Image
from fastapi import APIRouter
from pydantic import Field

from foveal.engine.aio.admission import Ticket
from foveal.errors import MediaError
from foveal.media.cancellation import check_cancelled
from foveal.media.formats import HEAD_BYTES, require_format
from foveal.media.image import Image, open_image
from foveal.media.pages import SentPage, count_pages
from foveal.media.sources import open_blob
from foveal.prompt.files import check_pdf_options
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.requests import Body
from foveal.server.protocol.wire import Json, json_response
from foveal.server.service import Service

router = APIRouter(include_in_schema=False)

_MAX_PAGES = 8  # of one request
_THUMBNAIL_EDGE = 320
_REPLY_COPIES = 3  # the text, its JSON, and the bytes of that


class PagesBody(Body):
    prompt_fields = ("file_data",)

    file_data: Annotated[str, Field(pattern="^data:")]
    password: str | None = None
    pages: Annotated[types.Listed[types.Positive], Field(max_length=_MAX_PAGES)] = Field(default_factory=list)
    thumbnails: bool = False


@post(router, "/render/pages", PagesBody)
async def render_pages(service: Service, ticket: Ticket, body: PagesBody) -> Reply:
    """Counts a PDF's pages, and draws some as the model gets them. One that fails has an `error`."""
    access = service.info.access

    def answer() -> Reply:
        check_pdf_options({"password": body.password})
        blob = open_blob(body.file_data, access, "image")
        require_format(blob.read(HEAD_BYTES), ("PDF",))
        count, pages = count_pages(blob, body.password, access.limits), []
        for number in body.pages:
            try:
                page = _drawn(open_image(SentPage(blob, number, body.password), access), body.thumbnails)
            except MediaError as error:
                check_cancelled()
                page = {"error": str(error)}
            ticket.charge(_REPLY_COPIES * (len(page.get("url", "")) + len(page.get("text", ""))))
            pages.append(page)
        return json_response({"count": count, "max_pages": access.limits.max_pages, "pages": pages})

    return await ticket.run(answer, is_large=True)


def _drawn(page: Image, is_thumbnail: bool) -> Json:
    picture = PIL.Image.fromarray(page.decode())
    if is_thumbnail:
        picture.thumbnail((_THUMBNAIL_EDGE, _THUMBNAIL_EDGE))
        return {"url": _data_url(picture, "jpeg")}
    return {"url": _data_url(picture, "png"), "text": page.text_layer(), "notes": page.notes}


def _data_url(picture: PIL.Image.Image, kind: str) -> str:
    picture.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
