"""The errors that foveal raises on purpose. Each message is one line that names the cause."""

from collections.abc import Sequence


class FovealError(Exception):
    """The base of every deliberate error."""

    results: Sequence[object] = ()
    """Set when some prompts of one call failed while running: each prompt's output, or its error."""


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


class PromptTooLongError(RequestError):
    """A prompt, with its media expanded, leaves no room for an answer."""


class EngineError(FovealError, RuntimeError):
    """The engine failed while it ran a valid request, or is closed."""
