"""How a request chooses its tokens and where it stops."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from foveal import checks
from foveal.errors import RequestError
from foveal.structured_outputs.params import RepetitionDetectionParams, StructuredOutputsParams, from_dict

MAX_SAMPLES = 128
MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 256, 4096
_ANY_ID = 2**31


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's names and defaults. Logprobs are those of the model, before any option here is applied."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 mean all
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16  # None: until the context is full
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    repetition_detection: RepetitionDetectionParams | None = None

    def __post_init__(self) -> None:
        self._check(_ANY_ID)

    def clone(self) -> Self:
        return copy.deepcopy(self)

    @classmethod
    def _without_answer(cls) -> Self:
        """For a request that wants only its prompt's hidden states."""
        params = cls()
        params.max_tokens = 0
        return params

    def _checked_copy(self, vocab_size: int) -> Self:
        """Fields may have been set since construction, and may be set again while the request runs."""
        params = copy.copy(self)
        params._check(vocab_size)
        return params

    def _check(self, vocab_size: int) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.logprobs is not None:
            self.logprobs = checks.integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"):
            checks.boolean(name, getattr(self, name))
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = checks.integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS)
        self._check_constraints()
        self._check_stops()
        self._check_token_ids(vocab_size)

    def _check_constraints(self) -> None:
        self.repetition_detection = from_dict(
            RepetitionDetectionParams, "repetition_detection", self.repetition_detection
        )
        self.structured_outputs = from_dict(
            StructuredOutputsParams, "structured_outputs", self.structured_outputs
        )
        for name in ("min_tokens", "allowed_token_ids"):
            if self.structured_outputs and getattr(self, name):
                raise RequestError(
                    f"{name} cannot go with structured_outputs, which it could contradict.", name
                )

    def _check_stops(self) -> None:
        given = [] if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = [checks.text("stop", stop) for stop in checks.items("stop", given)]
        if len(self.stop) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            checks.refuse("stop", f"at most {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters", given)

    def _check_token_ids(self, vocab_size: int) -> None:
        stops = [] if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = _distinct_ids("stop_token_ids", stops, vocab_size)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _distinct_ids("allowed_token_ids", self.allowed_token_ids, vocab_size)
            if not self.allowed_token_ids:
                checks.refuse("allowed_token_ids", "a list with at least one id", [])
        if self.logit_bias is not None:
            biases = checks.mapping("logit_bias", self.logit_bias)
            # JSON has only strings as keys.
            keys = [
                int(key) if isinstance(key, str) and key[:12].isdecimal() and not key[12:] else key
                for key in biases
            ]
            values = [checks.number("logit_bias", bias, -100, 100) for bias in biases.values()]
            self.logit_bias = dict(zip(checks.token_ids("logit_bias", keys, vocab_size), values, strict=True))


def _distinct_ids(name: str, value: object, vocab_size: int) -> list[int]:
    """Each step reads them all, so the vocabulary must bound their number."""
    return list(dict.fromkeys(checks.token_ids(name, value, vocab_size)))
