"""An overview and then slices, as in version 2.6, but with as many tokens as a slice's shape gives."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from foveal.core.units import Modality, Pixels
from foveal.errors import CheckpointError
from foveal.layers.siglip import SiglipConfig
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.media.image import Image
from foveal.media.resize import filter_of, resize
from foveal.media.video import Video
from foveal.models.minicpmv.config import TOWER_DEFAULTS
from foveal.models.minicpmv.slicing import Size, Slicer
from foveal.models.qwen3_5.chat import Qwen35Chat
from foveal.options import checks
from foveal.prompt.processor import Box, Clip, MediaPlan, Options, Slot, Timeline

_IMAGE, _VIDEO = "<|image_pad|>", "<|video_pad|>"
_DEFAULTS = {"max_slice_nums": 9, "use_image_id": True, "downsample_mode": "16x", "scale_resolution": 448}
_MERGED = {"16x": 4, "4x": 2}  # the patches along a token's side


def tower_config(config: Json) -> SiglipConfig:
    return SiglipConfig.parse({**TOWER_DEFAULTS, **(config.get("vision_config") or {})})


class MiniCpmV46Processor(Qwen35Chat):
    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {"image": [_IMAGE], "video": [_VIDEO]}
    options = frozenset({"max_slice_nums", "use_image_id", "downsample_mode"})
    costly_options = options - {"use_image_id"}
    size_hint = "max_slice_nums"
    low_detail: ClassVar[Options] = {"max_slice_nums": 1}
    control_tokens = (
        _IMAGE,
        _VIDEO,
        "<image>",
        "</image>",
        "<slice>",
        "</slice>",
        "<image_id>",
        "</image_id>",
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._patch_size = tower_config(checkpoint.config).patch_size
        image = checkpoint.processor_settings(required=True)
        video = checkpoint.processor_settings("video_processor") or image
        for settings in (image, video):
            for name, only in (("patch_size", self._patch_size), ("slice_mode", True), ("stack_frames", 1)):
                if settings.get(name, only) != only:
                    raise CheckpointError(
                        f"The processor setting {name} is {settings[name]}, but must be {only}."
                    )
        numbering = {"use_image_id": image.get("use_image_id", True)}
        self._settings = {_IMAGE: {**_DEFAULTS, **image}, _VIDEO: {**_DEFAULTS, **video, **numbering}}
        self._filters = {pad: filter_of(settings, "bicubic") for pad, settings in self._settings.items()}
        self._most_frames: int = video.get("max_num_frames") or 128

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        return self._plan(_IMAGE, image, options, ordinal, 1, lambda: [image.decode()])

    def plan_video(self, clip: Clip, options: Options) -> MediaPlan:
        return self._plan(_VIDEO, clip.video, options, clip.ordinal, len(clip.indices), clip.decode)

    def count_frames(self, timeline: Timeline, fps: float) -> int:
        return min(math.ceil(timeline.duration * fps), self._most_frames)

    def spread_frames(self, timeline: Timeline, count: int) -> Sequence[int]:
        """Each second's first frame if that is the count, and else an even choice among the tenths."""
        tenths = int(timeline.duration / 0.1)
        if count == math.ceil(timeline.duration):
            times = [float(second) for second in range(count)]
        elif count <= tenths:
            times = [tenth / 10 for tenth in np.linspace(0, tenths - 1, count, dtype=int)]
        else:
            return super().spread_frames(timeline, count)
        return [min(int(time * timeline.fps), timeline.frames - 1) for time in times]

    def _plan(
        self,
        pad: str,
        media: Image | Video,
        options: Options,
        ordinal: int,
        frames: int,
        decode: Callable[[], Iterable[Pixels]],
    ) -> MediaPlan:
        settings = {**self._settings[pad], **options}
        if checks.text("downsample_mode", mode := settings["downsample_mode"]) not in _MERGED:
            checks.refuse("downsample_mode", "16x or 4x", mode)
        step = self._patch_size * _MERGED[mode]
        most = checks.integer("max_slice_nums", settings["max_slice_nums"], 1)
        slicing = Slicer(settings["scale_resolution"], step, prefers_rows=True).slice(
            media.width, media.height, most
        )
        slicing.check_size(media.width, media.height, self._patch_size)

        def slot(size: Size, box: Box) -> Slot:
            return Slot(
                pad, (size[1] // step, size[0] // step), size[0] * size[1] // self._patch_size**2, box
            )

        def cut() -> Iterator[Pixels]:
            resized = partial(resize, kind=self._filters[pad])
            return (unit for frame in decode() for unit in slicing.cut(frame, resized))

        number = [f"<image_id>{ordinal}</image_id>"] * checks.boolean(
            "use_image_id", settings["use_image_id"]
        )
        return MediaPlan(
            [*number, *slicing.pieces(slot) * frames], slicing.canvas, cut, recipe=(slicing, mode)
        )
