"""Has the model read a page, and leads it out of any loop."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from foveal.batch.rows import Row
from foveal.batch.workers import Worker
from foveal.core.outputs import RequestOutput
from foveal.documents.loops import find_loop
from foveal.documents.text_layer import share_read
from foveal.engine.aio.async_llm import AsyncLLM
from foveal.engine.generation_config import command_defaults
from foveal.errors import ConfigError, PromptTooLongError
from foveal.loader.checkpoint import Checkpoint
from foveal.media.image import open_image
from foveal.options.engine import EngineConfig
from foveal.parsers.markup import Markdown
from foveal.server.protocol.wire import Json
from foveal.utils.words import missing_passages

_CHECK_EVERY = 32  # tokens
_MOST_CUTS = 12
_NEW_TOKENS = 24  # that must be kept between two cuts, or the model is back in the same loop


@dataclass(frozen=True)
class Reading:
    """What is asked of every page."""

    markup: Markdown
    prompt: str
    max_tokens: int


class PageReader(Worker):
    """A reply has the page's `text`, the number of loops that were cut, and any `problem`."""

    def __init__(
        self, reading: Reading, checkpoint: Checkpoint | None, model: str, options: Mapping[str, Any]
    ) -> None:
        llm = AsyncLLM.from_config(
            EngineConfig.from_options(model, options), model, trusted=True, checkpoint=checkpoint
        )
        self._reading, self._tokenizer = reading, llm.get_tokenizer()
        defaults = command_defaults(options.get("override_generation_config"), llm.info.tokenizer.id_of)
        # The limit is for all of a page's requests together, and its tags are read from the token ids.
        defaults |= {"max_tokens": None, "skip_special_tokens": False}
        self._params = replace(llm.get_default_sampling_params(), **defaults)
        super().__init__(llm)

    async def _check(self) -> None:
        if "image" not in self._llm.info.modalities:
            raise ConfigError("This model takes no images, so it cannot read a page.")

    async def _reply(self, row: Row) -> Json:
        page, markup = row.content, self._reading.markup
        layer = await asyncio.to_thread(lambda: open_image(page, self._llm.info.access).text_layer())
        token_ids, cuts, problem = await self._read(page, layer)
        text = self._text(token_ids)
        read = markup.plain(text)
        if not problem and _leaves_out(text, read, layer, has_looped=bool(cuts)):
            problem = "the model left out part of the page"
        if problem:
            problem += "; the rest is from the text layer" if layer else "; the rest is missing"
        elif cuts and not layer:  # after a cut, the model may end the page early
            problem = "a loop was cut, and there is no text layer to show that nothing is missing"
        addition = missing_passages(read, layer) if problem else ""
        return {"text": markup.finished(text, addition), "loops": cuts, "problem": problem}

    async def _read(self, page: object, layer: str) -> tuple[list[int], int, str | None]:
        """The answer's tokens, the number of cuts, and why it did not come to its own end, if so."""
        content = [{"type": "image", "image": page}, {"type": "text", "text": self._reading.prompt}]
        messages = [{"role": "user", "content": content}]
        outputs = self._llm.chat(messages, self._params)
        kept: list[int] = []
        last_cut, tries = -_NEW_TOKENS, 0
        for cuts in range(_MOST_CUTS):
            try:
                kept, ending = await self._follow(outputs, kept, layer)
            except PromptTooLongError:
                if not cuts:
                    raise
                ending = "length"
            if ending != "repetition":
                return kept, cuts, None if ending == "stop" else "the answer reached the limit on tokens"
            if len(kept) < last_cut + _NEW_TOKENS:
                kept, tries = kept[:last_cut], tries + 1
            else:
                last_cut, tries = len(kept), 0
            if not (ways := self._reading.markup.ways_on(self._text(kept))[tries:]):
                break
            kept += self._tokenizer.encode(ways[0], add_special_tokens=False)
            # As ids, since tags in a message would be escaped. The prefix cache still holds the page.
            opening = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            prompt = {"prompt_token_ids": opening + kept, "multi_modal_data": {"image": page}}
            outputs = self._llm.generate(prompt, self._params)
        return kept, cuts + 1, "the model kept looping"

    async def _follow(
        self, outputs: AsyncGenerator[RequestOutput, None], kept: list[int], layer: str
    ) -> tuple[list[int], str | None]:
        """Looks for a loop at fixed lengths, so that the cut does not depend on how the tokens arrived."""
        limit, checked = self._reading.max_tokens, len(kept)
        async with aclosing(outputs):
            async for output in outputs:
                answer = output.outputs[0]
                token_ids = kept + answer.token_ids
                while checked + _CHECK_EVERY <= min(len(token_ids), limit):
                    checked += _CHECK_EVERY
                    if (length := find_loop(self._text(token_ids[:checked]), layer)) is not None:
                        return self._first(token_ids[:checked], length), "repetition"
                if len(token_ids) > limit:
                    return token_ids[:limit], "length"
        return token_ids[:-1] if answer.finish_reason == "stop" else token_ids, answer.finish_reason

    def _first(self, token_ids: list[int], length: int) -> list[int]:
        """The fewest tokens that spell `length` whole characters."""

        def spelt(count: int) -> int:
            return len(self._text(token_ids[:count]).removesuffix("\ufffd"))

        return token_ids[: bisect_left(range(len(token_ids)), length, key=spelt)]

    def _text(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=not self._reading.markup.keeps_tags)


def _leaves_out(text: str, read: str, layer: str, *, has_looped: bool) -> bool:
    """An honest answer lacks the words within pictures, and differs from a layer that is garbled."""
    if has_looped:
        return share_read(read, layer) < 0.9
    enough = 0.4 if any(mark in text for mark in ("<picture>", "<chart>", "![")) else 0.8
    return share_read(read, layer) < enough and len(read) < enough * len(layer)
