"""The model's side of a conversation in a terminal, whether it runs here or on a server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import click

from foveal.cli.attachments import Medium, Piece
from foveal.engine.generation_config import given_sampling
from foveal.errors import RequestError
from foveal.media.sources import MediaAccess

_NOT_SHOWN = ("logprobs", "prompt_logprobs")


class Message(NamedTuple):
    role: str
    pieces: Sequence[Piece]

    def spelt(self, part_of: Callable[[Medium], object]) -> dict[str, object]:
        if self.role != "user":
            return {"role": self.role, "content": self.pieces[0]}
        parts = [{"type": "text", "text": p} if isinstance(p, str) else part_of(p) for p in self.pieces]
        return {"role": self.role, "content": parts}


class Words(NamedTuple):
    text: str
    cut_by: str | None = None


class Speaker(ABC):
    reads_documents: bool
    """Whether it was trained on pictures of pages, and so is not given their text."""
    takes_images: bool
    access: MediaAccess
    max_length: int | None

    @abstractmethod
    def answer(
        self, messages: Sequence[Message], content: str, *, shows_progress: bool
    ) -> Generator[Words, None, None]:
        """Yields at least once. `content` says how documents at URLs are read."""

    @abstractmethod
    def close(self) -> None: ...


def cause_of_cut(finish_reason: str | None, tokens: int | None, max_tokens: int | None) -> str | None:
    if finish_reason != "length":
        return None
    return "--max-tokens" if max_tokens and tokens == max_tokens else "the context's end"


def pop_sampling(options: dict[str, Any], schema: object = None, flag: str = "") -> dict[str, Any]:
    """The fields of `SamplingParams` that were given to a command which shows only one answer's text."""
    own = {name: options.pop(name) for name in ("temperature", "max_tokens")}
    given = given_sampling(options.pop("sampling_params"), **own)
    if given.get("n", 1) != 1 or any(given.get(name) is not None for name in _NOT_SHOWN):
        raise RequestError("Only one answer's text is shown; run-batch gives n answers and logprobs.")
    if schema is None:
        return given
    if "structured_outputs" in given:
        raise click.UsageError(f"With {flag}, --sampling-params must be a dict without structured_outputs.")
    return given_sampling(given, structured_outputs={"json": schema})
