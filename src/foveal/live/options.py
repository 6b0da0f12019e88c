"""The options of `LLM.watch`, which are also the flags of `foveal watch`."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from foveal.options.base import AnyDict, Options, Text

_Seconds = Annotated[float, Field(ge=1e-3, le=1e9)]


@dataclass(frozen=True, kw_only=True)
class WatchOptions(Options):
    every: Annotated[_Seconds, "Answer after each of so many seconds of video."] = 2.0
    window: Annotated[_Seconds, "Show the model the last so many seconds."] = 8.0
    fps: Annotated[
        float | None,
        Field(ge=1e-6, le=1e4),
        "Take this many frames a second, in place of the model's own rate.",
    ] = None
    live: Annotated[
        bool | None, "Skip windows when the model falls behind. By default, all but files do."
    ] = None
    skip_unchanged: Annotated[
        bool, "Skip windows in which nothing has changed. It can miss small things."
    ] = False
    change_threshold: Annotated[
        float, Field(ge=0, le=1), "A change is this share of full brightness, in a cell of a 32 by 32 grid."
    ] = 0.05
    timeout: Annotated[
        _Seconds, "After so many silent seconds, a stream is reconnected and a file has ended."
    ] = 10.0
    system: Annotated[Text | None, "Begin with this system message."] = None
    mm_processor_kwargs: Annotated[AnyDict | None, "Choose the resolution."] = None
    chat_template_kwargs: Annotated[AnyDict | None, "Set the chat template's variables."] = None
