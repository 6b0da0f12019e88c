"""foveal as an engine under test, driven as its server drives it."""

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foveal.bench.work import WorkCounter
from foveal.bench.workloads import Question, Timing, Work
from foveal.core.outputs import RequestOutput
from foveal.core.units import Unit
from foveal.documents.page_reader import PageReader, Reading
from foveal.engine.aio.async_llm import AsyncLLM
from foveal.engine.request import Job, Request
from foveal.loader.entry import open_checkpoint
from foveal.media.pages import Page
from foveal.models.registry import family_of, gguf_layouts
from foveal.options.engine import EngineConfig
from foveal.options.sampling import SamplingParams
from foveal.parsers.markup import Markdown
from foveal.prompt.inputs import Chat


class Foveal:
    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        self._llm = AsyncLLM(model, **options)
        self.modalities = frozenset(self._llm.info.modalities)

    def ask(self, questions: Sequence[Question]) -> Timing:
        if questions[0].pdf:
            return asyncio.run(self._read_page(questions[0], questions[0].pdf))
        start = time.time()
        outputs = asyncio.run(self._answers(questions))
        first, self._last = outputs[0], (questions[0], outputs)
        return Timing(
            first_token=min(output.metrics.first_token_time or 0 for output in outputs) - start,
            last_token=max(output.metrics.last_token_time or 0 for output in outputs) - start,
            prompt_tokens=len(first.prompt_token_ids),
            encoded_units=sum(item.num_encoded_units for item in first.media) if first.media else None,
            tokens=sum(len(output.outputs[0].token_ids) for output in outputs),
        )

    def last_work(self) -> Work | None:
        config = EngineConfig.from_options(self._model, self._options)
        checkpoint = open_checkpoint(config, gguf_layouts)
        family = family_of(checkpoint, model_impl=config.model_impl)
        if not family.runs_on_shapes:
            return None
        question, outputs = self._last
        cached = [flag for item in outputs[0].media for flag in item.cached]
        encoded = [
            unit for unit, flag in zip(asyncio.run(self._units(question)), cached, strict=True) if not flag
        ]
        return WorkCounter(checkpoint, family, config.quantization).work(outputs, encoded)

    async def _read_page(self, question: Question, pdf: Path) -> Timing:
        """As `foveal convert` does. The page is the same in each repeat, so a salt defeats the caches."""
        markup = self._llm.info.document_format or Markdown()
        reading = Reading(markup, question.text, question.tokens, question.text_source)
        start = time.perf_counter()
        await PageReader(self._llm, reading, uuid.uuid4().hex).read(Page(pdf, 1), 1)
        seconds = time.perf_counter() - start
        if question.text_source == "auto":
            return Timing(seconds, seconds, 0)
        return Timing(seconds, seconds, len((await self._plan(question)).planned.layout.token_ids))

    async def _plan(self, question: Question) -> Request:
        with self._llm.admission.admit() as ticket:
            return await self._llm.plan(ticket, Job(Chat(_messages(question)), SamplingParams(max_tokens=1)))

    async def _units(self, question: Question) -> list[Unit]:
        request = await self._plan(question)
        plans = [entry.plan for entry in request.planned.layout.items]
        return [
            Unit.of(pixels, slot.rows, slot.cost)
            for p in plans
            for pixels, slot in zip(p.cut(), p.units, strict=True)
        ]

    async def _answers(self, questions: Sequence[Question]) -> list[RequestOutput]:
        return await asyncio.gather(*map(self._answer, questions))

    async def _answer(self, question: Question) -> RequestOutput:
        params = SamplingParams(temperature=0, max_tokens=question.tokens, ignore_eos=not question.may_end)
        outputs = self._llm.chat(_messages(question), params)
        [last] = [output async for output in outputs if output.finished]
        return last


def _messages(question: Question) -> list[dict[str, Any]]:
    image = question.image
    parts: list[Any] = [{"type": "image", "image": image}] if image else []
    parts += [{"type": "video", "video": list(question.frames), "fps": 1}] if question.frames else []
    return [{"role": "user", "content": [*parts, question.text]}]
