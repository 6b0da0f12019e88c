"""What the log will say of the request in progress. It holds no word that the caller chose."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from foveal.engine.aio.tally import Tally
from foveal.errors import MediaError, PromptTooLongError, RequestError

IN_MESSAGE = "foveal.entry"  # the key under which a replica sends its own with the end of a reply
_KINDS = {PromptTooLongError: "The prompt is too long.", MediaError: "Media cannot be read."}


@dataclass
class Entry:
    cause: str | None = None
    param: str | None = None
    tally: Tally = field(default_factory=Tally)


current_entry: ContextVar[Entry] = ContextVar("entry")


def entry() -> Entry:
    """Outside a server, one that nobody reads."""
    return current_entry.get(None) or Entry()


def note_failure(error: Exception, status: int, message: str) -> None:
    """A message about the request's own contents may quote them, so only its kind is kept."""
    if isinstance(error, MediaError) and error.limit:
        message = f"Media exceeds {error.limit}."
    elif isinstance(error, RequestError):
        kinds = (text for kind, text in _KINDS.items() if isinstance(error, kind))
        message = next(kinds, "The body is invalid.")
    elif status in (404, 405):
        message = "There is no such route, model or adapter." if status == 404 else "The method is wrong."
    entry().cause, entry().param = message, getattr(error, "param", None)
