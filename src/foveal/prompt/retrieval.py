"""What embedders and rerankers are asked, and how a family lays that out as a prompt."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from foveal.errors import RequestError
from foveal.loader.checkpoint import Checkpoint
from foveal.media.cancellation import check_cancelled
from foveal.options import checks
from foveal.prompt.conversation import text_of
from foveal.prompt.inputs import Chat, Parts, PromptOptions
from foveal.prompt.size_limits import check_characters
from foveal.tokenizer.tokenizer import Tokenizer

_BLANK = "\x01"  # No text begins or ends with it.
_CHARACTERS_PER_TOKEN = 32  # far above the average of any text


class Pair(NamedTuple):
    """What a reranker is asked. Each side is a list of content parts, and may be empty."""

    query: Sequence[object]
    document: Sequence[object]
    instruction: str | None


class Retrieval:
    """This base embeds a prompt as it is, and cannot score. A family overrides what its models need."""

    instruction: str | None = None
    """Set if `to_embed` adds one, which then stands for the checkpoint's default prompt."""
    verdict_tokens: tuple[str, str] | None = None
    """A reranker's score is the probability of the first of these against the second."""

    def __init__(self, checkpoint: Checkpoint, template: str | None, default_prompt: str | None) -> None:
        """`default_prompt` is from the checkpoint's sentence-transformers files."""

    def to_embed(self, prompt: object, options: PromptOptions) -> tuple[object, PromptOptions]:
        return prompt, options

    def to_score(self, pair: Pair) -> object:
        """A prompt after which the verdict comes. The query's media must come before the document's."""
        raise NotImplementedError


def pairs_of(queries: object, documents: object, instruction: object = None) -> list[Pair]:
    """One query for all the documents, or one for each."""
    task = None if instruction is None else checks.text("instruction", instruction)
    asked, given = _each("query", queries), _each("documents", documents)
    if len(asked) not in (1, len(given)):
        raise RequestError(
            f"There are {len(asked)} queries for {len(given)} documents; send 1, or one each.", "query"
        )
    return [Pair(query, document, task) for query, document in zip(cycle(asked), given)]


def blanked(prompt: object) -> object:
    """With `_BLANK` in place of what a limit may cut: a pair's document, or all but an instruction."""
    match prompt:
        case Pair():
            return prompt._replace(document=[_BLANK])
        case Parts():
            return Parts([_BLANK])
        case Chat(messages=[{"role": "system" | "developer"} as first, _, *_]):
            return Chat([first, {"role": "user", "content": _BLANK}], prompt.options)
        case Chat():
            return Chat([{"role": "user", "content": _BLANK}], prompt.options)
    return _BLANK


def shortened(parts: Sequence[object], tokens: int, tokenizer: Tokenizer, max_length: int) -> list[object]:
    """With only the first `tokens` of their text. Images and videos stay."""
    kept: list[object] = []
    for part in parts:
        check_cancelled()
        if (text := text_of(part)) is None:
            kept.append(part)
        elif tokens:
            text = text[: tokens * _CHARACTERS_PER_TOKEN]
            check_characters(len(text), max_length)
            starts = tokenizer.starts_in(text)
            kept.append(text[: starts[tokens]] if tokens < len(starts) else text)
            tokens = max(0, tokens - len(starts))
    return kept


def _each(name: str, given: object) -> list[Sequence[object]]:
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        raise RequestError(f"{name} is empty.", name)
    return [_parts(name, item) for item in items]


def _parts(name: str, item: object) -> Sequence[object]:
    if isinstance(item, str):
        return [item] if item else []
    if not isinstance(item, Mapping):
        checks.refuse(name, "a string, a dict, or a list of those", item)
    if "content" in item:
        content = checks.mapping(name, item, ["content"])["content"]
        return _parts(name, content) if isinstance(content, str) else checks.items("content", content)
    fields = checks.mapping(name, item, ["video", "image", "text", "content"])
    return [
        {"type": kind, kind: fields[kind]}
        for kind in ("video", "image", "text")
        if _is_given(fields.get(kind))
    ]


def _is_given(value: object) -> bool:
    return value is not None and not (isinstance(value, str) and not value)
