"""The errors that foveal raises on purpose. Each message is one line that names the cause."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """One step of the way to what is at fault: a field or a file, or an entry of a list."""

    name: str
    index: int | None = None

    def __str__(self) -> str:
        if self.index is None:
            return self.name
        # Media is counted across the whole prompt, as people count, and not within one field.
        is_media = self.name in ("image", "video", "frame")
        return f"{self.name} {self.index + 1}" if is_media else f"{self.name}[{self.index}]"


class FovealError(Exception):
    """The base of every deliberate error."""

    path: tuple[Place, ...] = ()
    """Where in the input it arose, from the outside in. The message begins with it."""
    results: Sequence[object] = ()
    """Set when some prompts of one call failed while running: each prompt's output, or its error."""

    def __str__(self) -> str:
        return ": ".join([*map(str, self.path), super().__str__()])


class ConfigError(FovealError, ValueError):
    """An engine option is wrong, or cannot be honoured on this machine."""


class CheckpointError(FovealError, ValueError):
    """A model's files are missing, damaged or of an unknown kind."""


class RequestError(FovealError, ValueError):
    """A request is at fault. `param` names the field, where one can be named."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class MediaError(RequestError):
    """An image or a video cannot be reached, cannot be read, or exceeds a limit."""

    def __init__(self, message: str, param: str | None = None, *, limit: str | None = None) -> None:
        super().__init__(message, param)
        self.limit = limit  # the one of `media_limits` that it exceeds, if any


class PromptTooLongError(RequestError):
    """A prompt, with its media expanded, leaves no room for an answer."""


class EngineError(FovealError, RuntimeError):
    """The engine failed while it ran a valid request, or is closed."""


class OverloadedError(FovealError):
    """There is no room for a request now, though there may be soon."""


def too_long(max_length: int, detail: str) -> PromptTooLongError:
    """LiteLLM knows this error by its first words, and LangChain by "prompt is too long"."""
    opening = f"This model's maximum context length is {max_length} tokens (max_model_len)"
    return PromptTooLongError(f"{opening}, and the prompt is too long: {detail}.", "prompt")


@contextmanager
def at(place: Place | None) -> Iterator[None]:
    """Adds a step, if there is one, to the path of an error in the input."""
    try:
        yield
    except RequestError as error:
        error.path = (place, *error.path) if place else error.path
        raise


def naming(name: str, index: int | None = None) -> AbstractContextManager[None]:
    return at(Place(name, index))


def places_in(field: str, count: int) -> list[Place | None]:
    """For each entry of a field. An only entry needs none."""
    return [Place(field, index) if count > 1 else None for index in range(count)]
