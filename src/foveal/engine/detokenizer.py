"""One answer as its caller sees it: text, logprobs, and why it ended."""

from collections.abc import Iterable

from foveal.engine.repetition import ends_in_a_loop
from foveal.engine.text import TextStream
from foveal.outputs import CompletionOutput, FinishReason, Logprob
from foveal.prompt.tokenizer import Tokenizer
from foveal.sampling_params import SamplingParams
from foveal.step import RankedToken, Sample
from foveal.structured_outputs.matcher import Matcher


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
        matcher: Matcher | None,
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self._index, self._params, self._tokenizer, self._eos_ids = index, params, tokenizer, eos_ids
        self.matcher = matcher
        self._text = TextStream(params.stop or (), params.include_stop_str_in_output)
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._stop_reason: int | str | None = None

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
            params.skip_special_tokens and tokenizer.is_control(token_id)
        )
        data = b"" if hidden else tokenizer.bytes_of(token_id)
        if (stop := self._text.push(data, may_stop=len(self._token_ids) > params.min_tokens)) is not None:
            self.finish("stop", stop)
        elif stops:
            self.finish("stop", None if is_eos else token_id)
        elif self.matcher and self.matcher.advance(token_id):
            self.finish("stop")
        elif (
            params.repetition_detection
            and len(self._token_ids) >= params.min_tokens
            and ends_in_a_loop(self._token_ids, params.repetition_detection)
        ):
            self.finish("repetition", "repetition_detected")
        elif is_last:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        if self.finish_reason is None:
            self._text.finish()
            self.finish_reason, self._stop_reason = reason, stop_reason

    def output(self) -> CompletionOutput:
        has_logprobs = self._params.logprobs is not None
        return CompletionOutput(
            index=self._index,
            text=self._text.text,
            token_ids=list(self._token_ids),
            cumulative_logprob=self._cumulative_logprob if has_logprobs else None,
            logprobs=list(self._logprobs) if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
