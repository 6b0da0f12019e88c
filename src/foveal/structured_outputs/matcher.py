"""Structured outputs: llguidance says which tokens may come next."""

import threading
from collections import OrderedDict

import llguidance
from llguidance import LLMatcher

from foveal.errors import EngineError, RequestError
from foveal.prompt.escapes import Escaper
from foveal.prompt.tokenizer import Tokenizer
from foveal.structured_outputs.compiler import converted
from foveal.structured_outputs.params import StructuredOutputsParams

_PARAM = "structured_outputs"
_KEPT_GRAMMARS = 32


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> bytes:
        """A bit for each token, the lowest first."""
        return self._matcher.compute_bitmask()

    def advance(self, token_id: int) -> bool:
        """Whether the answer is now complete. Raises if the grammar fails, which stops the matcher too."""
        self._matcher.consume_token(token_id)
        if failure := self.error():
            raise failure
        return self._matcher.is_stopped()

    def error(self) -> RequestError | None:
        if not self._matcher.is_error():
            return None
        return RequestError(f"{_PARAM}: {_one_line(self._matcher.get_error())}", _PARAM)


class Grammars:
    """Compiles grammars, and keeps the latest. Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._source = tokenizer, vocab_size, sorted(eos_ids)
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._compiled: OrderedDict[tuple[str, str], LLMatcher] = OrderedDict()
        self._lock = threading.Lock()

    def start(self, params: StructuredOutputsParams) -> Matcher:
        kind, text = key = params._source()
        with self._lock:
            compiled = self._compiled.get(key)
            vocabulary = self._vocabulary = self._vocabulary or _vocabulary(*self._source)
        if compiled is None:
            try:
                grammar = converted(kind, text)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"{_PARAM}.{kind}: {_one_line(str(error))}", _PARAM) from error
            except OSError as error:
                raise EngineError(f"A grammar could not be tried: {error}") from error
            compiled = LLMatcher(vocabulary, grammar, log_level=0)
            if refusal := Matcher(compiled).error():
                raise refusal
        with self._lock:
            self._compiled[key] = compiled
            self._compiled.move_to_end(key)
            if len(self._compiled) > _KEPT_GRAMMARS:
                self._compiled.popitem(last=False)
            return Matcher(compiled.deep_copy())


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


def _one_line(message: str) -> str:
    return " ".join(message.split())[:400]
