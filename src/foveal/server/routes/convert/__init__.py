"""`/v1/convert`"""

from contextlib import aclosing
from functools import partial

from fastapi import APIRouter

from foveal.engine.aio.admission import Ticket
from foveal.server.exchange import Reply, post
from foveal.server.protocol.wire import DONE, Events, event, json_response
from foveal.server.routes.convert.body import ConvertBody
from foveal.server.routes.convert.conversion import Conversion
from foveal.server.service import Service

router = APIRouter()


@post(router, "/v1/convert", ConvertBody)
async def convert(service: Service, ticket: Ticket, body: ConvertBody) -> Reply:
    """Converts a PDF, a TIFF or an image. A stream has an event for each page, and one for the document."""
    conversion = Conversion(service, ticket, body)
    if body.stream:
        return _events(conversion, ticket)
    async with aclosing(conversion.pages()) as pages:
        pictures = {path: url async for page in pages for path, url in page["pictures"].items()}
    whole = await conversion.document() | {"pictures": pictures}
    return await ticket.run(lambda: json_response(whole))


async def _events(conversion: Conversion, ticket: Ticket) -> Events:
    async with aclosing(conversion.pages()) as pages:
        async for page in pages:
            yield await ticket.run(partial(event, page))
    yield await ticket.run(partial(event, await conversion.document())) + DONE
