"""How a request chooses its tokens and where it stops."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from foveal.errors import RequestError
from foveal.options import checks
from foveal.options.base import AnyDict, DictOf, ListOf, NonNegative, Options, Positive, Text
from foveal.options.structured_outputs import RepetitionDetectionParams, StructuredOutputsParams
from foveal.options.unknown_fields import instead, known_fields

MAX_LOGPROBS = 20
_NGRAM_SIZE = "no_repeat_ngram_size"
_OTHER_BANS = instead(f"Send {_NGRAM_SIZE}, which covers the whole answer.", "ngram_size", "window_size")


def _key_as_id(key: Any) -> object:
    """JSON has only strings as keys."""
    is_digits = isinstance(key, str) and key[:12].isdecimal() and not key[12:]
    return int(key) if is_digits or (isinstance(key, Integral) and not isinstance(key, bool)) else key


LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Seed = Annotated[int, Field(ge=-(2**63), le=2**64 - 1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=4096)]
_Stops = _Stop | Annotated[ListOf[_Stop], Field(max_length=256)]
_Words = Annotated[ListOf[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=1024)]
_Id = Annotated[int, Field(ge=0, le=2**31 - 1)]
# Each step reads them all, so the vocabulary must bound their number.
_Ids = Annotated[ListOf[_Id], AfterValidator(lambda ids: list(dict.fromkeys(ids)))]
LEAST_BIAS = -100  # which in effect bans a token
_Biases = DictOf[Annotated[_Id, BeforeValidator(_key_as_id)], Annotated[float, Field(ge=LEAST_BIAS, le=100)]]


@dataclass(kw_only=True)
class SamplingParams(Options):
    """vLLM's names and defaults. Logprobs are those of the model, before any option here is applied."""

    n: Annotated[int, Field(ge=1, le=128), "Generate this many answers."] = 1
    temperature: Annotated[float, Field(ge=0), "Divide the logits by it; 0 takes the likeliest token."] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1), "Keep the likeliest tokens, up to this probability."] = 1.0
    top_k: Annotated[int, Field(ge=-1), "Keep this many of the likeliest tokens; 0 and -1 keep all."] = 0
    min_p: Annotated[float, Field(ge=0, le=1), "Drop tokens below this share of the top probability."] = 0.0
    seed: Annotated[Seed | None, "The same seed gives the same answer."] = None
    max_tokens: Annotated[Positive | None, "End an answer after this many tokens."] = 16  # None: no limit
    min_tokens: Annotated[NonNegative, "Do not end an answer before it has this many tokens."] = 0
    presence_penalty: Annotated[_Penalty, "Lower a token's logit by this once it is in the answer."] = 0.0
    frequency_penalty: Annotated[_Penalty, "Lower a token's logit by this for each use in the answer."] = 0.0
    repetition_penalty: Annotated[
        float, Field(ge=1e-6, le=1e6), "Above 1, it discourages the tokens of the prompt and the answer."
    ] = 1.0
    stop: Annotated[_Stops | None, "End an answer at any of these strings."] = None
    stop_token_ids: Annotated[_Ids | None, "End an answer at any of these tokens."] = None
    ignore_eos: Annotated[bool, "Go on after the end-of-sequence token."] = False
    logprobs: Annotated[LogprobCount | None, "Give each token's logprob, and this many of the best."] = None
    prompt_logprobs: Annotated[LogprobCount | None, "Give such logprobs for the prompt's tokens."] = None
    skip_special_tokens: Annotated[bool, "Leave special tokens out of the text."] = True
    include_stop_str_in_output: Annotated[bool, "Keep the stop string at the end of the text."] = False
    logit_bias: Annotated[_Biases | None, "Add each value to the logit of the token id in its key."] = None
    allowed_token_ids: Annotated[_Ids | None, Field(min_length=1), "Choose only among these tokens."] = None
    bad_words: Annotated[_Words | None, "Never finish the tokens that spell any of these."] = None
    extra_args: Annotated[AnyDict | None, "Its no_repeat_ngram_size bans repeats of so many tokens."] = None
    structured_outputs: Annotated[StructuredOutputsParams | None, "Hold answers to exactly one form."] = None
    repetition_detection: Annotated[RepetitionDetectionParams | None, "End an answer that loops."] = None
    thinking_token_budget: Annotated[NonNegative | None, "End the thoughts after this many tokens."] = None
    prediction: Annotated[Text | None, "Expect the answer to repeat much of this; it only adds speed."] = None

    def clone(self) -> Self:
        return copy.deepcopy(self)

    @property
    def _ngram_size(self) -> int:
        return int((self.extra_args or {}).get(_NGRAM_SIZE, 0))

    @property
    def _has_bans(self) -> bool:
        return bool(self.bad_words or self._ngram_size)

    @property
    def _is_constrained(self) -> bool:
        """Whether the tokens that may come next depend on the last one."""
        return bool(self.structured_outputs) or self._has_bans or self.thinking_token_budget is not None

    def _checked_copy(self, vocab_size: int) -> Self:
        """Fields may have been set since construction, and may be set again while the request runs."""
        params = copy.copy(self)
        params._check()
        params.extra_args = _honoured(params.extra_args)
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            if (largest := max(getattr(params, name) or [0])) >= vocab_size:
                raise RequestError(f"{name} has the id {largest}, but the last is {vocab_size - 1}.", name)
        return params

    def _check(self) -> None:
        self._make_plain()
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        _honoured(self.extra_args)
        checks.integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.allowed_token_ids and self.thinking_token_budget is not None:
            raise RequestError(
                "allowed_token_ids cannot go with thinking_token_budget, which it could contradict.",
                "allowed_token_ids",
            )
        for name in ("min_tokens", "allowed_token_ids"):
            if self.structured_outputs and getattr(self, name):
                raise RequestError(
                    f"{name} cannot go with structured_outputs, which it could contradict.", name
                )


def _honoured(extra_args: Mapping[str, Any] | None) -> dict[str, int] | None:
    """vLLM leaves them to its plug-ins. This is the one of MinerU's, which takes a negative size for 0."""
    try:
        given = known_fields(extra_args or {}, [_NGRAM_SIZE], _OTHER_BANS)
        return {name: max(0, checks.integer(name, size, -1)) for name, size in given.items()} or None
    except RequestError as error:
        raise RequestError(str(error), "extra_args") from None
