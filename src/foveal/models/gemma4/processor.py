"""One unit for an image or a frame, scaled up or down to a budget of tokens."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch

from foveal.core.units import Modality, Pixels
from foveal.errors import CheckpointError
from foveal.layers.vision import PixelScale
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.media.image import Image
from foveal.media.resize import filter_of, resize
from foveal.models.gemma4.tower import tower_settings
from foveal.options import checks
from foveal.prompt.processor import Clip, MediaPlan, Options, Processor, Slot, Timeline

_START, _END, _IMAGE, _VIDEO = "<|image>", "<image|>", "<|image|>", "<|video|>"
_BUDGETS = (70, 140, 280, 560, 1120)


class Gemma4Chat(Processor):
    turn_token = "<|turn>"
    shown_tokens = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
    control_tokens: ClassVar[Sequence[str]] = shown_tokens
    stop_tokens = ("<turn|>", "<|tool_response>")


class Gemma4Processor(Gemma4Chat):
    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {"image": [_IMAGE], "video": [_VIDEO]}
    options = frozenset({"max_soft_tokens"})
    costly_options = options
    size_hint = "max_soft_tokens"
    low_detail: ClassVar[Options] = {"max_soft_tokens": 70}
    control_tokens = (_START, _END, _IMAGE, _VIDEO, *Gemma4Chat.shown_tokens)

    def __init__(self, checkpoint: Checkpoint) -> None:
        tower = tower_settings(checkpoint.config)
        image = checkpoint.processor_settings(required=True)
        video = checkpoint.processor_settings("video_processor")
        for settings in (image, video):
            _check(settings, tower)
        self._pool, self._patch_size = tower["pooling_kernel_size"], tower["patch_size"]
        self._image_filter, self._video_filter = filter_of(image, "bicubic"), filter_of(video, "bicubic")
        self._budgets = {_IMAGE: image.get("max_soft_tokens", 280), _VIDEO: video.get("max_soft_tokens", 70)}
        self._most_frames = self.default_frames = int(video.get("num_frames") or 32)

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        slot, size = self._fitted(_IMAGE, image.width, image.height, options)

        def cut() -> Iterator[Pixels]:
            yield resize(image.decode(), size, self._image_filter)[None]

        return MediaPlan([_START, slot, _END], size, cut, recipe=size)

    def plan_video(self, clip: Clip, options: Options) -> MediaPlan:
        slot, size = self._fitted(_VIDEO, clip.video.width, clip.video.height, options)
        pieces: list[str | Slot] = []
        for time in clip.times:
            pieces += [" ", f"{int(time // 60):02}:{int(time % 60):02} {_START}", slot, _END]

        def cut() -> Iterator[Pixels]:
            return (resize(frame, size, self._video_filter)[None] for frame in clip.decode())

        assumed = f"the frames came without a rate, so {self.bare_frames_fps:g} fps is assumed; pass fps"
        return MediaPlan(pieces[1:], size, cut, recipe=size, notes=(assumed,) * clip.rate_is_assumed)

    def count_frames(self, timeline: Timeline, fps: float) -> int:
        return min(int(timeline.frames / timeline.fps * fps), self._most_frames)

    def spread_frames(self, timeline: Timeline, count: int) -> Sequence[int]:
        # In float32, whose rounding decides between two frames now and then.
        return torch.arange(0, timeline.frames, timeline.frames / count).int().tolist()[:count]

    def _fitted(self, pad: str, width: int, height: int, options: Options) -> tuple[Slot, tuple[int, int]]:
        budget = checks.integer("max_soft_tokens", options.get("max_soft_tokens", self._budgets[pad]), 1)
        if budget not in _BUDGETS:
            checks.refuse("max_soft_tokens", f"one of {', '.join(map(str, _BUDGETS))}", budget)
        step = self._pool * self._patch_size
        growth = math.sqrt(budget * step**2 / (height * width))
        rows, columns = (math.floor(growth * side / step) for side in (height, width))
        if not (rows and columns):
            length = min(max(width, height) // min(width, height), budget)
            rows, columns = (length, 1) if rows else (1, length)
        return Slot(pad, (rows, columns), rows * columns * self._pool**2), (columns * step, rows * step)


def _check(settings: Json, tower: Json) -> None:
    for name in ("patch_size", "pooling_kernel_size"):
        if settings.get(name, tower[name]) != tower[name]:
            raise CheckpointError(
                f"The processor's {name} is {settings[name]}, but the tower's is {tower[name]}."
            )
    scale = PixelScale.parse({**settings, "do_normalize": True}, [0] * 3, [1] * 3)
    if settings.get("do_normalize") is not False and scale != PixelScale([0] * 3, [1] * 3):
        raise CheckpointError("The processor's image_mean must be 0, and its image_std 1.")
