"""Turns one answer's tokens into text and logprobs, and decides where it ends."""

import codecs
from collections.abc import Iterable, Sequence

from foveal.core.outputs import CompletionOutput, FinishReason, Logprob
from foveal.core.step import RankedToken, Sample
from foveal.engine.repetition import RepetitionDetector
from foveal.options.sampling import SamplingParams
from foveal.parsers import doctags
from foveal.parsers.thoughts import Phase, Thoughts
from foveal.structured_outputs.constraint import Constraint
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.utils.notices import notice_once


def named_logprobs(tokens: Iterable[RankedToken], tokenizer: Tokenizer) -> dict[int, Logprob]:
    return {
        token_id: Logprob(logprob, rank, tokenizer.bytes_of(token_id).decode(errors="replace"))
        for token_id, logprob, rank in tokens
    }


class Detokenizer:
    def __init__(
        self,
        index: int,
        params: SamplingParams,
        tokenizer: Tokenizer,
        eos_ids: frozenset[int],
        matcher: Constraint | None,
        thinking: tuple[Thoughts, Phase] | None = None,
    ) -> None:
        """With `thinking`, which has the phase after the prompt, stop strings apply only outside thoughts."""
        self._thoughts = thinking[0] if thinking else None
        self._phase: Phase = thinking[1] if thinking else "over"
        self.finish_reason: FinishReason | None = None
        self._index, self._params, self._tokenizer, self._eos_ids = index, params, tokenizer, eos_ids
        self.matcher = matcher
        self._text = TextStream(params.stop or (), params.include_stop_str_in_output)
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []  # since the last `take`, as is the stream's text
        self._taken: tuple[int, FinishReason | None] = 0, None
        self._cumulative_logprob = 0.0
        self._stop_reason: int | str | None = None
        self._repetition: RepetitionDetector | None = None  # only while it runs, as many answers may wait

    def accept(self, sample: Sample, *, is_last: bool) -> None:
        """Raises RequestError if the grammar fails on this token."""
        params, tokenizer, token_id = self._params, self._tokenizer, sample.token_id
        self._token_ids.append(token_id)
        if sample.logprobs:
            self._cumulative_logprob += sample.logprobs[0].logprob
            self._logprobs.append(named_logprobs(sample.logprobs, tokenizer))

        is_eos = token_id in self._eos_ids
        stops = is_eos or token_id in (params.stop_token_ids or ())
        hidden = (stops and not params.include_stop_str_in_output) or (
            params.skip_special_tokens and tokenizer.is_skipped(token_id)
        )
        if hidden and tokenizer.token_of(token_id) == doctags.OPENING:
            notice_once(
                "skip_special_tokens strips this answer's tags, without which it is no document; "
                "set it to false to keep them."
            )
        data = b"" if hidden else tokenizer.bytes_of(token_id)
        if self._thoughts:
            self._phase = self._thoughts.next_phase(self._phase, token_id, is_space=data.isspace())
        may_stop = len(self._token_ids) > params.min_tokens and self._phase == "over"
        if (stop := self._text.push(data, may_stop=may_stop)) is not None:
            self.finish("stop", stop)
        elif stops:
            self.finish("stop", None if is_eos else token_id)
        elif self.matcher and self.matcher.advance(token_id):
            self.finish("stop")
        elif self._ends_in_a_loop(token_id) and len(self._token_ids) >= params.min_tokens:
            self.finish("repetition", "repetition_detected")
        elif is_last:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        if self.finish_reason is None:
            self._text.finish()
            self.finish_reason, self._stop_reason, self._repetition = reason, stop_reason, None

    @property
    def num_tokens(self) -> int:
        return len(self._token_ids)

    @property
    def has_news(self) -> bool:
        return self._taken != (len(self._token_ids), self.finish_reason)

    def take(self) -> CompletionOutput:
        """The text, tokens and logprobs since the last call."""
        has_logprobs = self._params.logprobs is not None
        delta = CompletionOutput(
            index=self._index,
            text=self._text.take(),
            token_ids=self._token_ids[self._taken[0] :],
            cumulative_logprob=self._cumulative_logprob if has_logprobs else None,
            logprobs=self._logprobs if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
        self._logprobs, self._taken = [], (len(self._token_ids), self.finish_reason)
        return delta

    def _ends_in_a_loop(self, token_id: int) -> bool:
        if not (detection := self._params.repetition_detection):
            return False
        self._repetition = self._repetition or RepetitionDetector(detection)
        return self._repetition.push(token_id)


class TextStream:
    """Releases all but an unfinished character and a possible start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._released: list[str] = []
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, data: bytes, *, may_stop: bool = True) -> str | None:
        """Returns the stop string that these bytes complete, if any. Nothing may be pushed after that."""
        seen = len(self._held)
        held = self._held + self._decoder.decode(data)
        found = [(held.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops if may_stop]
        # The one that ends first, so that the result does not depend on how the text fell into tokens.
        if matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
            end, start, stop = min(matches)
            self._released.append(held[: end if self._include_stop else start])
            self._held = ""
            self._decoder.reset()
            return stop
        safe = next((i for i in range(len(held)) if self._could_start_a_stop(held[i:])), len(held))
        self._released.append(held[:safe])
        self._held = held[safe:]
        return None

    def finish(self) -> None:
        self._released.append(self._held + self._decoder.decode(b"", final=True))
        self._held = ""

    def take(self) -> str:
        """What has been released since the last call."""
        text, self._released = "".join(self._released), []
        return text

    def _could_start_a_stop(self, tail: str) -> bool:
        return any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops)
