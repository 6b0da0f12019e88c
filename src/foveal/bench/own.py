"""foveal as an engine under test, driven as its server drives it."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from foveal.bench.work import WorkCounter
from foveal.bench.workloads import Question, Timing, Work
from foveal.checkpoint import Checkpoint
from foveal.engine.async_llm import AsyncLLM
from foveal.engine.jobs import chat_plan
from foveal.outputs import RequestOutput
from foveal.prompt.chat_template import ChatOptions
from foveal.sampling_params import SamplingParams


class Foveal:
    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        self._llm = AsyncLLM(model, **options)
        self.modalities = frozenset(self._llm._engine.planner.processor.markers)

    def ask(self, questions: Sequence[Question]) -> Timing:
        start = time.time()
        outputs = asyncio.run(self._answers(questions))
        first, self._last = outputs[0], (questions[0], outputs)
        return Timing(
            first_token=min(output.metrics.first_token_time or 0 for output in outputs) - start,
            last_token=max(output.metrics.last_token_time or 0 for output in outputs) - start,
            prompt_tokens=len(first.prompt_token_ids),
            encoded_units=sum(item.num_encoded_units for item in first.media) if first.media else None,
        )

    def last_work(self) -> Work:
        (question, outputs), planner = self._last, self._llm._engine.planner
        spans = planner.prepare(chat_plan(_messages(question), ChatOptions())(planner, 1)).prompt.spans
        cached = [flag for item in outputs[0].media for flag in item.cached]
        encoded = [span.unit for span, flag in zip(spans, cached, strict=True) if not flag]
        checkpoint = Checkpoint(self._model, self._options.get("revision"), self._options.get("hf_overrides"))
        return WorkCounter(checkpoint, self._options.get("quantization")).work(outputs, encoded)

    async def _answers(self, questions: Sequence[Question]) -> list[RequestOutput]:
        return await asyncio.gather(*map(self._answer, questions))

    async def _answer(self, question: Question) -> RequestOutput:
        params = SamplingParams(temperature=0, max_tokens=question.tokens, ignore_eos=True)
        [last] = [output async for output in self._llm.chat(_messages(question), params) if output.finished]
        return last


def _messages(question: Question) -> list[dict[str, Any]]:
    parts: list[Any] = [{"type": "image", "image": question.image}] if question.image else []
    parts += [{"type": "video", "video": list(question.frames), "fps": 1}] if question.frames else []
    return [{"role": "user", "content": [*parts, question.text]}]
