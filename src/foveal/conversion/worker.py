"""Reads a job's rows, each of which is a page, and gives the pages back from their records."""

import asyncio
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from foveal.batch.rows import Row, number_of
from foveal.batch.workers import Worker
from foveal.documents.page import ReadPage
from foveal.documents.page_reader import PageReader, Reading
from foveal.engine.aio.async_llm import AsyncLLM
from foveal.errors import ConfigError
from foveal.loader.checkpoint import Checkpoint
from foveal.media.image import open_image
from foveal.media.pages import Page
from foveal.options.engine import EngineConfig
from foveal.parsers.markup import Markdown
from foveal.server.protocol.wire import Json

# A page holds its pixels while it is read. On a CPU, more at once would add memory and little speed.
_PAGES_AT_ONCE = 16
LEFT_OUT = "it is left out: "
_PAGE = TypeAdapter(ReadPage)


class PageWorker(Worker):
    """A reply has the `page`, and any `notes` on how it was drawn."""

    def __init__(
        self, reading: Reading, checkpoint: Checkpoint | None, model: str, options: Mapping[str, Any]
    ) -> None:
        config = EngineConfig.from_options(model, options)
        llm = AsyncLLM.from_config(config, model, trusted=True, checkpoint=checkpoint)
        self._reader = PageReader(llm, reading)
        most = config.max_num_seqs
        self._turns = asyncio.Semaphore(min(most, _PAGES_AT_ONCE) if llm.info.on_cpu else most)
        super().__init__(llm)

    async def _check(self) -> None:
        if "image" not in self._llm.info.modalities:
            raise ConfigError("This model takes no images, so it cannot read a page.")

    async def _reply(self, row: Row) -> Json:
        source = row.content
        async with self._turns:
            image = await asyncio.to_thread(open_image, source, self._llm.info.access)
            page = await self._reader.read(source, source.number if isinstance(source, Page) else 1)
        return {
            "page": _PAGE.dump_python(page, mode="json", exclude_defaults=True),
            "notes": [note for note in image.notes if note not in page.problems],
        }


def page_of(record: Json, markup: Markdown) -> ReadPage:
    number, reply = number_of(record) or 0, record["response"]["body"]
    if record["error"]:
        return ReadPage(number, "failed", problems=[LEFT_OUT + record["error"]["message"]])
    if not is_of_first_release(record):
        return _PAGE.validate_python(reply["page"])
    problems = [reply["problem"]] if reply["problem"] else []
    return ReadPage(
        number,
        "model",
        elements=markup.elements(reply["text"]),
        problems=problems,
        is_incomplete=any("missing" in problem for problem in problems),
        loops=reply["loops"],
    )


def notes_of(record: Json) -> list[str]:
    notes: list[str] = record["response"]["body"].get("notes", [])
    return notes


def is_of_first_release(record: Json) -> bool:
    """Its reply is the model's `text`, and lacks the page's size."""
    return "text" in record["response"]["body"]
