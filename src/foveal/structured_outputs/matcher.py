"""Structured outputs: llguidance says which tokens may come next."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, partial

import llguidance
from llguidance import LLMatcher

from foveal.errors import EngineError, RequestError
from foveal.options.grammar_spec import GrammarSpec
from foveal.options.structured_outputs import StructuredOutputsParams
from foveal.structured_outputs.compiler import converted
from foveal.tokenizer.escapes import Escaper
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.utils.notices import notice_for_client

_PARAM = "structured_outputs"
_KEPT_GRAMMARS = 32
_DEAD_END = "the answer has reached a place from which the grammar allows no way on."
# llguidance gives a line's number and a cause, and then lists the lines around it.
_COMPLAINT = re.compile(r"(?:at (\d+)\(\d+\): )?(.*?)(?: \d+ \| .*)?")


class GrammarError(RequestError):
    """`line` and `cause` are for a caller who wrote the grammar on another's behalf."""

    line: int | None = None
    cause = ""


class Matcher:
    """A place in a grammar. Each answer advances a copy of its own."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._ahead: LLMatcher | None = None  # for drafts; it is kept, as a copy costs the answer's length

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A bit for each token, the lowest first."""
        return self._matcher.compute_bitmask()

    def allowed_after(self, draft: Iterable[int]) -> Iterator[bytes]:
        """After each token of a draft, for as far as the grammar lets the answer go on.

        On a copy, since a failure in tokens that are never chosen must not count.
        """
        ahead, self._ahead = self._ahead or self._matcher.deep_copy(), None
        masks: list[bytes] = []
        for token_id in draft:
            if not ahead.try_consume_tokens([token_id]):
                break
            if ahead.is_stopped():
                return iter(masks)
            mask = ahead.compute_bitmask()
            if ahead.is_error():
                return iter(masks)
            masks.append(mask)
        if ahead.rollback(len(masks)):  # which some grammars do not allow
            ahead.compute_bitmask()  # or llguidance could give the draft's last mask again, for other tokens
            self._ahead = None if ahead.is_stopped() else ahead
        return iter(masks)

    def advance(self, token_id: int) -> bool:
        """Whether the answer is now complete. Raises if the grammar fails, which stops the matcher too."""
        self._matcher.consume_token(token_id)
        if self._ahead and not self._ahead.consume_token(token_id):
            self._ahead = None
        if failure := self.error():
            raise failure
        return self._matcher.is_stopped()

    def error(self) -> GrammarError | None:
        return _refusal(_PARAM, self._matcher.get_error()) if self._matcher.is_error() else None


class Grammars:
    """Compiles grammars, and keeps the latest. Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        vocabulary = cache(partial(_vocabulary, tokenizer, vocab_size, sorted(eos_ids)))
        self._compile = lru_cache(_KEPT_GRAMMARS)(partial(_compile, vocabulary))

    def start(self, params: StructuredOutputsParams) -> Matcher:
        """It is shared, and so only to be copied."""
        return self._compile(params._source())


def _compile(vocabulary: Callable[[], llguidance.LLTokenizer], source: GrammarSpec) -> Matcher:
    try:
        grammar, notices = converted(source)
    except (ValueError, RecursionError) as error:
        raise _refusal(f"{_PARAM}.{source.kind}", str(error)) from error
    except OSError as error:
        raise EngineError(f"A grammar could not be tried: {error}") from error
    matcher = Matcher(LLMatcher(vocabulary(), grammar, log_level=0))
    if refusal := matcher.error():
        raise refusal
    for notice in notices:
        notice_for_client(notice)
    return matcher


def _refusal(subject: str, complaint: str) -> GrammarError:
    cause = complaint.partition("<state>")[0]  # which begins a dump of the parser
    complaint = " ".join(cause.replace("NoExtensionBias", _DEAD_END).split())[:400]
    error = GrammarError(f"{subject}: {complaint}", _PARAM)
    if found := _COMPLAINT.fullmatch(complaint):
        error.line, error.cause = int(found[1]) if found[1] else None, found[2]
    return error


class _Tokens:
    """The vocabulary in the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_id: int) -> None:
        self._tokenizer, self._escape = tokenizer, Escaper(tokenizer.control_tokens)
        self.eos_token_id = eos_id
        self.tokens = [tokenizer.bytes_of(token_id) for token_id in range(vocab_size)]
        self.special_token_ids = [
            token_id for token_id in range(vocab_size) if tokenizer.is_control(token_id)
        ]
        self._single_bytes = {
            token: token_id for token_id, token in enumerate(self.tokens) if len(token) == 1
        }

    def __call__(self, text: str) -> list[int]:
        """Text that the grammar forces. Some tokenizers put a space before it, which it must not get."""
        ids = self._tokenizer.encode(self._escape(text))
        if b"".join(self.tokens[token_id] for token_id in ids) == text.encode():
            return ids
        return [self._single_bytes[bytes([byte])] for byte in text.encode()]


def _vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_ids: list[int]) -> llguidance.LLTokenizer:
    if not eos_ids:
        raise RequestError(f"{_PARAM} needs a model that has an end-of-text token.", _PARAM)
    tokens = llguidance.TokenizerWrapper(_Tokens(tokenizer, vocab_size, eos_ids[0]))
    return llguidance.LLTokenizer(tokens, eos_token=eos_ids)
