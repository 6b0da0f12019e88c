"""Asks the model about a picture, and leads it out of any loop."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from foveal.core.outputs import CompletionOutput, RequestOutput
from foveal.documents.reading.loops import find_loop
from foveal.engine.aio.async_llm import AsyncLLM
from foveal.errors import PromptTooLongError
from foveal.media.image import DeferredImage, Image
from foveal.media.pixels import Colour, Pixels
from foveal.media.sources import MediaAccess
from foveal.options.sampling import SamplingParams
from foveal.parsers.markup import Markdown

_CHECK_EVERY = 32  # tokens
_MOST_CUTS = 12
_NEW_TOKENS = 24  # This many must be kept between two cuts, or the model is back in the same loop.


@dataclass(frozen=True)
class Reading:
    """What is asked of every page."""

    markup: Markdown
    prompt: str
    max_tokens: int
    text_source: Literal["auto", "model"] = "auto"
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `SamplingParams`. The answers are greedy unless these say otherwise."""


class Picture(Image, DeferredImage):
    """Pixels that many requests show, and that are hashed once for all of them."""

    def __init__(self, pixels: Pixels, edge: int | None = None) -> None:
        """The model sees it with `edge` pixels on its longer side, or else at the model's own size."""
        self.pixels, self.edge = pixels, edge
        self.height, self.width = pixels.shape[:2]

    def open(self, access: MediaAccess, background: Colour) -> Image:
        return self

    def decode(self) -> Pixels:
        return self.pixels.copy()

    def digest(self) -> bytes:
        return self._digest

    @cached_property
    def _digest(self) -> bytes:
        return super().digest()


@dataclass
class Answer:
    text: str = ""
    cuts: int = 0
    problem: str | None = None
    """Why it did not come to its own end."""
    logprobs: list[float] = field(default_factory=list)

    @property
    def confidence(self) -> float:
        return fmean(self.logprobs or [0])


class Model:
    def __init__(self, llm: AsyncLLM, reading: Reading, salt: str | None) -> None:
        self.markup, self.prompt, self.max_tokens = reading.markup, reading.prompt, reading.max_tokens
        self._llm, self._salt, self._tokenizer = llm, salt, llm.get_tokenizer()
        # The limit is for all of an answer's requests together, and its tags are read from the token ids.
        defaults = {"temperature": 0, **reading.sampling, "max_tokens": None, "skip_special_tokens": False}
        self._params = replace(llm.get_default_sampling_params(), **defaults)
        self.in_pool = llm.in_pool
        self._openings: dict[str, list[int]] = {}

    async def go_on(
        self, picture: Picture, prompt: str, written: str, limit: int, draft: str = "", stop: str = ""
    ) -> str:
        """What it writes next. The prefix cache still holds the picture, and most of what is written."""
        written_ids = self._tokenizer.encode(written, add_special_tokens=False)
        params = replace(
            self._params, max_tokens=limit, prediction=draft or None, stop=[stop] if stop else []
        )
        async with aclosing(self._generate(picture, prompt, written_ids, params)) as outputs:
            (whole,) = [output async for output in outputs if output.finished]
        text = self._text(_without_end(whole.outputs[0]))
        return text.partition(stop)[0] if stop else text

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    async def read(self, picture: Picture, prompt: str, limit: int, draft: str = "") -> Answer:
        """The whole answer, of at most `limit` tokens. The draft also tells a true repeat from a loop."""
        limit = min(limit, self.max_tokens)
        answer, params = Answer(), replace(self._params, prediction=draft or None, logprobs=0)
        kept: list[int] = []
        last_cut, tries = -_NEW_TOKENS, 0
        while True:
            try:
                outputs = self._generate(picture, prompt, kept, params)
                kept, ending = await self._follow(outputs, kept, limit, draft, answer.logprobs)
            except PromptTooLongError:
                if not answer.cuts:
                    raise
                ending = "length"
            if ending != "repetition":
                answer.problem = None if ending == "stop" else "the answer reached the limit on tokens"
                break
            answer.cuts += 1
            if len(kept) < last_cut + _NEW_TOKENS:
                kept, tries = kept[:last_cut], tries + 1
            else:
                last_cut, tries = len(kept), 0
            ways = self.markup.ways_on(self._text(kept))[tries:]
            if not ways or answer.cuts == _MOST_CUTS:
                answer.problem = "the model kept looping"
                break
            kept += self._tokenizer.encode(ways[0], add_special_tokens=False)
        if thoughts := self._llm.info.thoughts:
            kept = kept[thoughts.count(self._opening(prompt), kept) :]
        answer.text = self._text(kept)
        return answer

    def _generate(
        self, picture: Picture, prompt: str, written: list[int], params: SamplingParams
    ) -> AsyncGenerator[RequestOutput, None]:
        # It is sent as ids, since tags in a message would be escaped.
        request: dict[str, Any] = {
            "prompt_token_ids": self._opening(prompt) + written,
            "multi_modal_data": {"image": picture},
            "mm_processor_kwargs": self._llm.info.edge_options(picture.edge) if picture.edge else None,
            "cache_salt": self._salt,
        }
        return self._llm.generate(request, params)

    def _opening(self, prompt: str) -> list[int]:
        if prompt not in self._openings:
            messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
            self._openings[prompt] = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return self._openings[prompt]

    async def _follow(
        self,
        outputs: AsyncGenerator[RequestOutput, None],
        kept: list[int],
        limit: int,
        draft: str,
        logprobs: list[float],
    ) -> tuple[list[int], str | None]:
        """Looks for a loop at fixed lengths, so that the cut does not depend on how the tokens arrived."""

        def ending(token_ids: list[int], reason: str | None) -> tuple[list[int], str | None]:
            new = zip(token_ids[len(kept) :], answer.logprobs or (), strict=False)
            # The numbers of a box are never sure, so only words tell how well the model can read.
            logprobs.extend(
                each[token_id].logprob
                for token_id, each in new
                if not each[token_id].decoded_token.isdecimal()
                and each[token_id].decoded_token not in _MARKUP
                and not each[token_id].decoded_token.startswith("<location ")
            )
            return token_ids, reason

        checked = len(kept)
        async with aclosing(outputs):
            async for output in outputs:
                answer = output.outputs[0]
                token_ids = kept + answer.token_ids
                while checked + _CHECK_EVERY <= min(len(token_ids), limit):
                    checked += _CHECK_EVERY
                    if (length := find_loop(self._text(token_ids[:checked]), draft)) is not None:
                        return ending(self._first(token_ids[:checked], length), "repetition")
                if len(token_ids) > limit:
                    return ending(token_ids[:limit], "length")
        return ending(kept + _without_end(answer), answer.finish_reason)

    def _first(self, token_ids: list[int], length: int) -> list[int]:
        """The fewest tokens that spell `length` whole characters."""

        def spelt(count: int) -> int:
            return len(self._text(token_ids[:count]).removesuffix("\ufffd"))

        return token_ids[: bisect_left(range(len(token_ids)), length, key=spelt)]

    def _text(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=not self.markup.keeps_tags)


_MARKUP = frozenset(("<", "loc", "_", "><", ">"))


def _without_end(answer: CompletionOutput) -> list[int]:
    return (
        answer.token_ids[:-1]
        if answer.finish_reason == "stop" and not isinstance(answer.stop_reason, str)
        else answer.token_ids
    )
