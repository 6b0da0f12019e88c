"""One unit for an image, one for each pair of a video's frames, and positions in time, row and column."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import ClassVar

import numpy as np
import torch

from foveal.core.units import Modality, Pixels, Positions
from foveal.errors import CheckpointError, RequestError
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.media.image import Image
from foveal.media.resize import filter_of, resize
from foveal.media.video import Video
from foveal.models.qwen_vl.config import PAIR, Generation, TowerConfig
from foveal.models.qwen_vl.positions import grid_positions
from foveal.models.qwen_vl.sizes import Limits, fitted
from foveal.options import checks
from foveal.prompt.processor import Clip, MediaPlan, Options, Placed, Processor, Slot, Timeline

_START, _END, _IMAGE, _VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
_FEWEST_PAIR_TOKENS, _MOST_PAIR_TOKENS = 128, 768
_WINDOW_FRAMES = (
    32  # that share Qwen3-VL's budget in a window; the published one then gives 768 tokens a pair
)
_CPU_OPERATIONS_A_MINUTE = 60 * 300e9  # of the native kernels, on two cores


def video_settings(checkpoint: Checkpoint) -> Json:
    return checkpoint.processor_settings("video_processor") or checkpoint.processor_settings()


class Qwen2VlProcessor(Processor):
    generation: ClassVar[Generation] = "2"
    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {"image": [_IMAGE], "video": [_VIDEO]}
    chat_markers: ClassVar[Mapping[Modality, str]] = {
        "image": _START + _IMAGE + _END,
        "video": _START + _VIDEO + _END,
    }
    options = frozenset({"min_pixels", "max_pixels", "size", "do_resize"})
    costly_options = options - {"do_resize"}
    size_hint = "max_pixels"
    low_detail: ClassVar[Options] = {"max_pixels": 448 * 448}
    control_tokens = (_START, _END, _IMAGE, _VIDEO)
    frames_per_unit = PAIR

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tower = tower = TowerConfig.parse(self.generation, checkpoint.config)
        image, video = checkpoint.processor_settings(required=True), video_settings(checkpoint)
        expected = {"patch_size": tower.patch_size, "merge_size": tower.merge, "temporal_patch_size": PAIR}
        for name, value in expected.items():
            if stated := {settings.get(name) or value for settings in (image, video)} - {value}:
                raise CheckpointError(
                    f"The processor's {name} is {stated.pop()}, but the tower's is {value}."
                )
        self._image_filter, self._video_filter = filter_of(image, "bicubic"), filter_of(video, "bicubic")
        self._image_limits = Limits(4 * 28**2, 1280 * 28**2).with_settings(image)
        self._pair_limits = Limits(
            *(n * tower.token_side**2 for n in (_FEWEST_PAIR_TOKENS, _MOST_PAIR_TOKENS))
        )
        self._video_settings = video
        self.video_fps = video.get("fps") or 2.0
        self._fewest_frames: int = video.get("num_frames") or video.get("min_frames") or 4
        self._most_frames: int = video.get("num_frames") or video.get("max_frames") or 768

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        limits = self._image_limits.with_size(options).with_pixels(options)
        size = self._unresized(image, options) or fitted(
            image.width, image.height, self._tower.token_side, limits
        )
        slot = self._slot(_IMAGE, size)

        def cut() -> Iterator[Pixels]:
            yield resize(image.decode(), size, self._image_filter)[None]

        return MediaPlan([slot], size, cut, recipe=size, cpu_notes=self._slowness([slot], "max_pixels"))

    def plan_video(self, clip: Clip, options: Options) -> MediaPlan:
        size = self._unresized(clip.video, options) or self._frame_size(clip, options)
        pieces = self._video_pieces(clip, size)
        notes: tuple[str, ...] = ()
        slowness = self._slowness([x for x in pieces if isinstance(x, Slot)], "max_pixels, fps or num_frames")
        if self.generation != "2" and clip.rate_is_assumed:
            notes = (f"the frames came without a rate, so {self.bare_frames_fps:g} fps is assumed; pass fps",)

        def cut() -> Iterator[Pixels]:
            frames = (resize(frame, size, self._video_filter) for frame in clip.decode())
            while pair := list(islice(frames, PAIR)):
                yield np.stack([pair[0], pair[-1]])  # an odd last frame is repeated

        return MediaPlan(pieces, size, cut, recipe=size, notes=notes, cpu_notes=slowness)

    def count_frames(self, timeline: Timeline, fps: float) -> int:
        return self._frames_at_rate(timeline, fps) // PAIR * PAIR

    def spread_frames(self, timeline: Timeline, count: int) -> Sequence[int]:
        # In float32, whose rounding decides between two frames now and then.
        return torch.linspace(0, timeline.frames - 1, count, dtype=torch.float32).round().long().tolist()

    def positions(self, length: int, items: Sequence[Sequence[Placed]]) -> Positions:
        return grid_positions(length, items)

    def _frames_at_rate(self, timeline: Timeline, fps: float) -> int:
        wanted = max(int(timeline.frames / timeline.fps * fps), self._fewest_frames)
        return min(wanted, self._most_frames, timeline.frames)

    def _frame_size(self, clip: Clip, options: Options) -> tuple[int, int]:
        """Files follow qwen-vl-utils. Frames that are handed over may have been through it already."""
        video, step, settings = clip.video, self._tower.token_side, self._video_settings
        limits = self._pair_limits.with_settings(settings)
        if video.is_encoded:
            most = min(limits.most, self._pair_limits.most)
            limits = Limits(min(max(limits.least, self._pair_limits.least), most), most)
        limits = limits.with_size(options).with_pixels(options)
        if (video.is_encoded or settings.get("cap_pixels_per_frame")) and not clip.windowed:
            budget = (settings.get("max_video_tokens") or 128_000) * step * step * 0.9
            share = max(budget / clip.frames_wanted * PAIR, int(limits.least * 1.05))
            limits = Limits(limits.least, min(limits.most, share))
        return fitted(video.width, video.height, step, limits)

    def _video_pieces(self, clip: Clip, size: tuple[int, int]) -> list[str | Slot]:
        return [self._slot(_VIDEO, size, time) for time in range(-(-len(clip.indices) // PAIR))]

    def _unresized(self, media: Image | Video, options: Options) -> tuple[int, int] | None:
        if checks.boolean("do_resize", options.get("do_resize", True)):
            return None
        if media.width % (step := self._tower.token_side) or media.height % step:
            raise RequestError(
                f"do_resize=False needs sides in multiples of {step}, not {media.width}x{media.height}.",
                "do_resize",
            )
        return media.width, media.height

    def _slot(self, pad: str, size: tuple[int, int], time: int = 0) -> Slot:
        columns, rows = (side // self._tower.token_side for side in size)
        return Slot(pad, (rows, columns), rows * columns * self._tower.merge**2, time=time)

    def _slowness(self, slots: Sequence[Slot], remedy: str) -> tuple[str, ...]:
        minutes = round(len(slots) * self._tower.operations(slots[0].cost) / _CPU_OPERATIONS_A_MINUTE)
        note = (
            f"its {len(slots) * slots[0].rows:,} tokens take about {minutes} minutes to encode on a CPU "
            f"with two cores; lower {remedy} in mm_processor_kwargs"
        )
        return (note,) if minutes >= 2 else ()


class Qwen25VlProcessor(Qwen2VlProcessor):
    """A pair's position in time follows the clock."""

    generation = "2.5"

    def _video_pieces(self, clip: Clip, size: tuple[int, int]) -> list[str | Slot]:
        # In float32, and truncated last, as in training.
        interval = np.float32(self._tower.positions_per_second) * np.float32(PAIR / clip.rate)
        times = np.arange(-(-len(clip.indices) // PAIR), dtype=np.float32) * interval
        if not times[-1] < 2**53:
            raise RequestError(f"A rate of {clip.rate:g} frames a second is too low.", "fps")
        return [self._slot(_VIDEO, size, int(time)) for time in times]


class Qwen3VlProcessor(Qwen2VlProcessor):
    """Each pair stands alone like an image, after its time in words. All pairs share one budget of pixels."""

    generation = "3"
    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {
        "image": [_IMAGE],
        "video": [_START + _VIDEO + _END, _VIDEO],
    }

    def count_frames(self, timeline: Timeline, fps: float) -> int:
        return self._frames_at_rate(timeline, fps)

    def spread_frames(self, timeline: Timeline, count: int) -> Sequence[int]:
        return Processor.spread_frames(self, timeline, count)

    def _frame_size(self, clip: Clip, options: Options) -> tuple[int, int]:
        """`size` bounds all frames together, and `min_pixels` and `max_pixels` bound each."""
        video, step, settings = clip.video, self._tower.token_side, self._video_settings
        frames = _WINDOW_FRAMES if clip.windowed else clip.frames_wanted
        least, most = self._pair_limits.with_settings({"size": settings.get("size")}).with_size(options)
        if settings.get("cap_pixels_per_frame"):
            cap = (settings.get("max_video_tokens") or _MOST_PAIR_TOKENS) * step * step
            most = frames * max(min(cap, most // frames), int(least * 1.05))
        frames += frames % PAIR
        each = Limits(1, np.inf).with_pixels(options)
        least, most = (min(max(limit, frames * each.least), frames * each.most) for limit in (least, most))
        growth = max(1, step / min(video.width, video.height))  # no side may round to nothing
        return fitted(
            int(video.width * growth), int(video.height * growth), step, Limits(least, most), frames
        )

    def _video_pieces(self, clip: Clip, size: tuple[int, int]) -> list[str | Slot]:
        pairs = (clip.times[first : first + PAIR] for first in range(0, len(clip.times), PAIR))
        slot = self._slot(_VIDEO, size)
        # These words are the model's prompt format.
        return [
            piece
            for pair in pairs
            for piece in (f"<{(pair[0] + pair[-1]) / 2:.1f} seconds>{_START}", slot, _END)
        ]
