"""One request's way from a file to its pages, and from those to a document."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath

from foveal.documents import document
from foveal.documents.page import ReadPage
from foveal.documents.page_reader import PageReader, Reading
from foveal.documents.pictures import Pictures
from foveal.engine.aio.admission import Ticket
from foveal.engine.aio.memory_budget import DECODER_BYTES_PER_PIXEL
from foveal.errors import ConfigError, EngineError, MediaError, OverloadedError, RequestError
from foveal.media.cancellation import check_cancelled
from foveal.media.downloads import Downloads
from foveal.media.image import Image, open_image
from foveal.media.pages import SentPage, images_in_file
from foveal.parsers.markup import Markdown
from foveal.server.protocol.wire import Json, Refusal, data_url, describe
from foveal.server.routes.convert.body import ConvertBody
from foveal.server.service import Service

_MOST_AT_ONCE = 8  # pages
_SHARE_OF_ROOM = 1 / 4  # that a request may take for more pages than one
_REPLY_COPIES = 3  # a result, its JSON, and the bytes of that
_BYTES_PER_PIECE = 400  # an element, a cell or a span, as objects


class Conversion:
    """All its pages together get one request's share of the engine. A page that fails spoils no other."""

    def __init__(self, service: Service, ticket: Ticket, body: ConvertBody) -> None:
        if "image" not in service.info.modalities:
            raise RequestError("This model takes no images, so it cannot read a page.")
        self._ticket, self._body, self._access = ticket, body, service.info.access
        self._llm = service.llm.on_behalf_of(ticket, service.adapters.for_model(body.model), body.priority)
        markup = service.info.document_format or Markdown()
        reading = Reading(markup, body.prompt or markup.prompt, body.max_tokens, body.text_source)
        self._reader = PageReader(self._llm, reading, body.cache_salt)
        self._pictures = Pictures(body.name)
        self._pages: list[ReadPage] = []
        self._errors: dict[int, Exception] = {}
        ticket.is_large = True

    async def pages(self) -> AsyncGenerator[Json, None]:
        """In their order. If every page fails, it yields none, and raises the first one's error."""
        sources = await self._sources()
        images = [await self._ticket.run(partial(self._probe, each), is_large=True) for each in sources]
        turns = asyncio.Semaphore(self._make_room([each for each in images if each]))
        self._ticket.is_waiting = False  # From here on, its pages are counted.
        tasks = [asyncio.create_task(self._read(*each, turns)) for each in zip(sources, images, strict=True)]
        try:
            unsent = []
            for task in tasks:
                page, result = await asyncio.shield(task)  # Ended alone, it would let another page begin.
                self._pages.append(page)
                unsent.append(result)
                while unsent and any(each.source != "failed" for each in self._pages):
                    yield unsent.pop(0)
            if unsent:
                raise self._errors[min(self._errors)]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def document(self) -> Json:
        text = await self._ticket.run(partial(self._written, self._pages), is_large=True)
        return {"object": "document", "text": text, "pages": [document.report(each) for each in self._pages]}

    async def _sources(self) -> list[object]:
        body, downloads = self._body, Downloads(self._access)
        source = downloads.without_urls(body.source(), "image", ())
        if downloads:
            with self._llm.metrics.media_fetch.time():
                await self._ticket.fetch(partial(downloads.fetch, self._ticket.charge))

        def choose() -> list[object]:
            try:
                document.check_format(body.to)
            except ConfigError as error:
                raise Refusal(501, str(error), "to") from None
            return images_in_file(source, self._access, body.pages, body.password, '"pages": "%s"')

        return await self._ticket.run(choose, is_large=True)

    def _probe(self, source: object) -> Image | None:
        try:
            return open_image(source, self._access)
        except MediaError as error:
            check_cancelled()
            self._errors[_number_of(source)] = error
            return None

    def _make_room(self, images: Sequence[Image]) -> int:
        """Pays for the pixels of some pages, and says of how many. A full budget so refuses it at once."""
        budget = self._ticket.budget
        pixels = max((image.width * image.height for image in images), default=1)
        size = min(DECODER_BYTES_PER_PIXEL * pixels, budget.input_capacity // 2)  # A huge page runs alone.
        spare = _SHARE_OF_ROOM * (budget.input_capacity - budget.input_bytes)
        count = max(1, min(len(images), _MOST_AT_ONCE, int(spare / size)))
        self._ticket.charge(count * size)
        return count

    async def _read(
        self, source: object, image: Image | None, turns: asyncio.Semaphore
    ) -> tuple[ReadPage, Json]:
        number, files = _number_of(source), {}
        async with turns:
            try:
                if image:
                    page = await self._reader.read(source, number)
                    if self._body.to != "doctags":
                        files = await self._llm.in_pool(partial(self._pictures.cut, page, image))
            except Exception as error:
                if isinstance(error, OverloadedError) or (
                    isinstance(error, EngineError) and self._llm.health_error()
                ):
                    raise
                self._errors[number] = error
            if number in self._errors:
                page = ReadPage(number, "failed", problems=[_message(self._errors[number])])
            result = await self._ticket.run(partial(self._result, page, files), is_large=True)
        return page, result | {
            "notes": [each for each in image.notes if each not in page.problems] if image else []
        }

    def _result(self, page: ReadPage, files: Mapping[PurePosixPath, bytes]) -> Json:
        spans = [each.spans for each in page.elements]
        spans += [cell.spans for each in page.elements for cell in each.cells]
        self._ticket.charge(_BYTES_PER_PIECE * (len(spans) + sum(map(len, spans))))
        urls = {str(path): data_url(data, "image/png") for path, data in files.items()}
        self._ticket.charge(_REPLY_COPIES * sum(map(len, urls.values())))
        return {"object": "page", **document.report(page), "text": self._written([page]), "pictures": urls}

    def _written(self, pages: Sequence[ReadPage]) -> str:
        body = self._body
        text = document.write(
            pages, body.to, name=body.name, headers=body.headers, picture=self._pictures.address
        )
        self._ticket.charge(_REPLY_COPIES * len(text))
        return text


def _number_of(source: object) -> int:
    return source.number if isinstance(source, SentPage) else 1


def _message(error: Exception) -> str:
    """The server's own faults go to its log."""
    return (str(error) if isinstance(error, RequestError) else describe(error)["message"]).rstrip(".")
