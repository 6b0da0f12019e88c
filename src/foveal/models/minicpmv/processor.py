"""An overview and then slices for an image. A video is a run of such images."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from foveal.core.units import Modality, Pixels
from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint
from foveal.media.image import Image
from foveal.media.resize import resize_with_pillow
from foveal.models.minicpmv.config import VisionConfig
from foveal.models.minicpmv.slicing import Size, Slicer, Slicing
from foveal.options import checks
from foveal.prompt.processor import Box, Clip, MediaPlan, Options, Processor, Slot, Timeline

_TOKENS = {  # by their names in the processor's settings
    "unk": "<unk>",
    "im_start": "<image>",
    "im_end": "</image>",
    "slice_start": "<slice>",
    "slice_end": "</slice>",
    "im_id_start": "<image_id>",
    "im_id_end": "</image_id>",
}
_VIDEO_DEFAULTS = {"max_slice_nums": 2, "use_image_id": False}
_MAX_FRAMES = 64


class MiniCpmVProcessor(Processor):
    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {
        "image": ["(<image>./</image>)"],
        "video": ["(<video>./</video>)"],
    }
    options = frozenset({"max_slice_nums", "use_image_id"})
    costly_options = options - {"use_image_id"}
    size_hint = "max_slice_nums"
    low_detail: ClassVar[Options] = {"max_slice_nums": 1}
    control_tokens = tuple(_TOKENS.values())
    stop_tokens = ("<|im_end|>", "<|endoftext|>")

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, settings = VisionConfig.parse(checkpoint), checkpoint.processor_settings(required=True)
        for name, token in _TOKENS.items():
            if settings.get(name, token) != token:
                raise CheckpointError(f"The processor setting {name}={settings[name]!r} is not supported.")
        self._queries = config.queries
        self._slicer = Slicer(settings.get("scale_resolution", 448), config.tower.patch_size)
        self._image_defaults = {
            "max_slice_nums": settings.get("max_slice_nums", 9),
            "use_image_id": settings.get("use_image_id", True),
        }

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        slicing, numbered = self._read(image.width, image.height, {**self._image_defaults, **options})
        pieces = self._picture(slicing, ordinal if numbered else None)
        return MediaPlan(
            pieces, slicing.canvas, lambda: slicing.cut(image.decode(), _resized), recipe=slicing
        )

    def plan_video(self, clip: Clip, options: Options) -> MediaPlan:
        slicing, numbered = self._read(clip.video.width, clip.video.height, {**_VIDEO_DEFAULTS, **options})
        pieces: list[str | Slot] = []
        for index in range(len(clip.indices)):
            pieces += ["\n", *self._picture(slicing, index if numbered else None)]

        def cut() -> Iterator[Pixels]:
            return (unit for frame in clip.decode() for unit in slicing.cut(frame, _resized))

        return MediaPlan(pieces[1:], slicing.canvas, cut, recipe=slicing)

    def count_frames(self, timeline: Timeline, fps: float) -> int:
        return min(len(_ticks(timeline, fps)), _MAX_FRAMES)

    def spread_frames(self, timeline: Timeline, count: int) -> Sequence[int]:
        ticks = _ticks(timeline, self.video_fps)
        if count > len(ticks):
            return [index * timeline.frames // count for index in range(count)]
        run = len(ticks) / count  # the middle tick of each run stands for it
        return [ticks[int(index * run + run / 2)] for index in range(count)]

    def _read(self, width: int, height: int, options: Options) -> tuple[Slicing, bool]:
        max_slices = checks.integer("max_slice_nums", options["max_slice_nums"], 1)
        slicing = self._slicer.slice(width, height, max_slices)
        slicing.check_size(width, height, self._slicer.patch)
        return slicing, checks.boolean("use_image_id", options["use_image_id"])

    def _picture(self, slicing: Slicing, number: int | None) -> list[str | Slot]:
        return [*([] if number is None else [f"<image_id>{number}</image_id>"]), *slicing.pieces(self._slot)]

    def _slot(self, size: Size, box: Box) -> Slot:
        # Every query looks at the whole slice, so the tokens form no grid.
        return Slot(_TOKENS["unk"], (1, self._queries), self._patches(size), box)

    def _patches(self, size: Size) -> int:
        return size[0] * size[1] // self._slicer.patch**2


def _ticks(timeline: Timeline, fps: float) -> range:
    return range(0, timeline.frames, max(1, round(timeline.fps / fps)))


def _resized(pixels: Pixels, size: Size) -> Pixels:
    """Width first, as the Pillow of training did. Pillow 13 picks the order by shape, and rounds between."""
    return resize_with_pillow(resize_with_pillow(pixels, (size[0], len(pixels)), "bicubic"), size, "bicubic")
