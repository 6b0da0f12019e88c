"""Reads a page. The command, Python and the server all read with this."""

from dataclasses import dataclass
from typing import Literal

from foveal.documents.page import ReadPage
from foveal.engine.aio.async_llm import AsyncLLM
from foveal.media.image import open_image
from foveal.parsers.markup import Markdown


@dataclass(frozen=True)
class Reading:
    """What is asked of every page."""

    markup: Markdown
    prompt: str
    max_tokens: int
    text_source: Literal["auto", "model"] = "auto"


class PageReader:
    def __init__(self, llm: AsyncLLM, reading: Reading, cache_salt: str | None = None) -> None:
        self._llm, self._reading, self._cache_salt = llm, reading, cache_salt

    async def read(self, source: object, number: int) -> ReadPage:
        """`source` is an image, or a page of a file. It raises what a request with that image would."""
        image = open_image(source, self._llm.info.access)
        content = [{"type": "image", "image": source}, {"type": "text", "text": self._reading.prompt}]
        params = self._llm.get_default_sampling_params()
        params.max_tokens, params.temperature = self._reading.max_tokens, 0
        messages = [{"role": "user", "content": content}]
        async for output in self._llm.chat(messages, params, cache_salt=self._cache_salt):
            text = output.outputs[0].text
        return ReadPage(number, "model", image.width, image.height, 0, self._reading.markup.elements(text))
