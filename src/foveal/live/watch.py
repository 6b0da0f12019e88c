"""Turns the windows of a live source into prompts, for both of the engine's faces."""

import asyncio
import os
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from threading import Event
from typing import Any

from foveal.core.outputs import RequestOutput, WatchOutput
from foveal.errors import RequestError
from foveal.live.feed import Feed
from foveal.live.options import WatchOptions
from foveal.live.source import FrameSource, Pushed
from foveal.live.window_video import KeptUnits, WindowVideo
from foveal.live.windows import Schedule, Window
from foveal.media.pixels import WHITE, checked_colour
from foveal.options import checks
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.frames import is_set
from foveal.prompt.inputs import Chat, PromptOptions, PromptSettings
from foveal.prompt.items import BACKGROUND

_POLL_SECONDS = 0.1


class Watch:
    def __init__(self, info: PromptSettings, question: str, options: Mapping[str, Any]) -> None:
        """It checks its options, and opens nothing."""
        if "video" not in info.modalities:
            raise RequestError("This model takes no video. Watch with one that does, such as SmolVLM2.")
        self._info = info
        self._question = checks.text("question", question)
        self._options = own = WatchOptions(**checks.mapping("watch", options, WatchOptions._options))
        self.prompt_options = PromptOptions(own.mm_processor_kwargs)
        wider = {**info.media_options.for_item("video", 0, 1), **(own.mm_processor_kwargs or {})}
        for name in ("start", "end", "num_frames"):
            if is_set(wider, name):
                raise RequestError(f"{name} does not apply to a watch. Set window and fps.", name)
        fps = own.fps or (wider["fps"] if is_set(wider, "fps") else info.video_fps)
        if not 1 <= (frames := own.window * checks.number("fps", fps, 1e-6)) <= info.access.limits.max_frames:
            most = f"{info.access.limits.max_frames:g} (max_frames)"
            raise RequestError(
                f"window times fps gives {frames:g} frames, but must be from 1 to {most}.", "window"
            )
        self._background = checked_colour(wider.get(BACKGROUND, WHITE))
        least_change = own.change_threshold if own.skip_unchanged else None
        self._schedule, self._kept = Schedule(own.every, own.window, fps, least_change), KeptUnits()

    def open(self, source: object, loop: asyncio.AbstractEventLoop | None = None) -> Feed:
        access, own, fps = self._info.access, self._options, self._schedule.fps
        opened: FrameSource
        if isinstance(source, str | os.PathLike):
            from foveal.live.streams import Stream  # loads PyAV

            opened = Stream(os.fsdecode(source), own.timeout, fps, access.limits, self._background, own.live)
        elif isinstance(source, AsyncIterable) and loop:
            opened = Pushed(_awaited(source, loop, stopped := Event()), fps, access, self._background)
            opened.stopped = stopped
        elif isinstance(source, Iterable) and not isinstance(source, bytes | bytearray):
            opened = Pushed(source, fps, access, self._background)
        else:
            checks.refuse("source", "a path, a URL, or an iterable of frames", type(source).__name__)
        self._source = opened
        return Feed(opened, self._schedule, own.live)

    def chat(self, window: Window) -> Chat:
        own, fps = self._options, self._schedule.fps
        video = WindowVideo(window, self._source.rate or fps, self._info.access.limits, self._kept)
        part = {"type": "video", "video": video, "start": window.start, "end": window.end, "fps": fps}
        system = [{"role": "system", "content": own.system}] if own.system else []
        turn = {"role": "user", "content": [part, {"type": "text", "text": self._question}]}
        return Chat([*system, turn], ChatOptions(chat_template_kwargs=own.chat_template_kwargs))


def watch_output(window: Window, output: RequestOutput, answer: str) -> WatchOutput:
    (seen,) = output.media
    about = seen.frame_times, seen.num_encoded_units, window.skipped, window.unchanged, window.gap
    is_cut = output.outputs[0].finish_reason == "length"
    return WatchOutput(window.start, window.end, answer, *about, is_cut, output)


def _awaited(
    frames: AsyncIterable[object], loop: asyncio.AbstractEventLoop, stopped: Event
) -> Iterator[object]:
    """For the reading thread. Each frame is awaited on the program's own loop."""
    iterator, end = aiter(frames), object()

    async def following() -> object:
        return await anext(iterator, end)

    with suppress(CancelledError):
        while not stopped.is_set():
            coming = asyncio.run_coroutine_threadsafe(following(), loop)
            while not wait([coming], _POLL_SECONDS).done:
                if stopped.is_set():
                    coming.cancel()
                    return
            if (frame := coming.result()) is end:
                return
            yield frame
