"""Square tiles and an overview for an image; one square for each frame of a video."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np

from foveal.core.units import Modality, Pixels
from foveal.errors import CheckpointError
from foveal.layers.siglip import SiglipConfig
from foveal.loader.checkpoint import Checkpoint
from foveal.media.image import Image
from foveal.media.resize import filter_of, resize
from foveal.options import checks
from foveal.prompt.processor import WHOLE, Box, Clip, MediaPlan, Options, Processor, Slot, Timeline

_PAD, _FENCE, _OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"
_LARGEST_EDGE = 4096
_ORDINARY_STRETCH = 4  # squaring a photo or a screen stays well below this


class Idefics3Processor(Processor):
    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {"image": [_PAD]}
    options = frozenset({"size", "do_image_splitting"})
    costly_options = options
    size_hint = 'size={"longest_edge": N}, or set do_image_splitting=False'
    low_detail: ClassVar[Options] = {"do_image_splitting": False}

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.processor_settings(required=True)
        tower = SiglipConfig.parse(checkpoint.config.get("vision_config") or {})
        self._tile: int = settings.get("max_image_size", {}).get("longest_edge", 364)
        block = checkpoint.config.get("scale_factor", 2)
        if self._tile // tower.patch_size != tower.side or tower.side % block:
            raise CheckpointError(
                f"max_image_size ({self._tile}) and scale_factor ({block}) do not fit the tower's "
                f"{tower.side} patches of {tower.patch_size} pixels a side."
            )
        self._grid, self._cost = (tower.side // block,) * 2, tower.side**2
        self._filter = filter_of(settings, "lanczos")
        self._defaults = {
            "size": settings.get("size", {"longest_edge": 4 * 364}),
            "do_image_splitting": settings.get("do_image_splitting", True),
        }

    def edge_options(self, options: Options, edge: int) -> Options:
        return {"size": {"longest_edge": min(edge, _longest_edge({**self._defaults, **options}["size"]))}}

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        options, tile = {**self._defaults, **options}, self._tile
        scaled = _scaled(image.width, image.height, _longest_edge(options["size"]))
        split = checks.boolean("do_image_splitting", options["do_image_splitting"])
        width, height = _stretched(*scaled, tile) if split else (tile, tile)
        rows, columns = height // tile, width // tile
        cells = (
            [(row, column) for row in range(rows) for column in range(columns)] if rows * columns > 1 else []
        )

        pieces: list[str | Slot] = []
        for row, column in cells:
            box = (column / columns, row / rows, (column + 1) / columns, (row + 1) / rows)
            pieces += [f"{_FENCE}<row_{row + 1}_col_{column + 1}>", self._slot(box)]
            pieces += ["\n"] if column == columns - 1 else []
        pieces += [*(["\n"] if cells else []), *self._overview()]

        def cut() -> Iterator[Pixels]:
            pixels = self._resize(image.decode(), scaled, (width, height))
            for row, column in cells:
                yield pixels[None, row * tile : (row + 1) * tile, column * tile : (column + 1) * tile]
            yield self._resize(pixels, (tile, tile))[None]

        notes = _stretch_notes((image.width, image.height), (width, height))
        return MediaPlan(pieces, (width, height), cut, recipe=(scaled, width, height), notes=notes)

    def _resize(self, pixels: Pixels, *sizes: tuple[int, int]) -> Pixels:
        """Through each size in turn: the model was trained on pixels that had been rounded at each."""
        for size in sizes:
            pixels = resize(pixels, size, self._filter)
        return pixels

    def _slot(self, box: Box) -> Slot:
        return Slot(_PAD, self._grid, self._cost, box)

    def _overview(self) -> list[str | Slot]:
        return [_FENCE + _OVERVIEW, self._slot(WHOLE), _FENCE]


class SmolVlmProcessor(Idefics3Processor):
    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {"image": [_PAD], "video": ["<video>"]}
    image_only_options = frozenset({"do_image_splitting"})
    size_hint_covers_video = False  # `size` changes a frame's sharpness, but it stays one tile

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = {**checkpoint.processor_settings(), **checkpoint.processor_settings("video_processor")}
        sampling = settings.get("video_sampling", {})
        self.video_fps = sampling.get("fps") or settings.get("fps") or 1
        self._max_frames: int = sampling.get("max_frames") or settings.get("num_frames") or 64
        self._frame_size = settings.get("size", self._defaults["size"])

    def count_frames(self, timeline: Timeline, fps: float) -> int:
        return min(round(timeline.duration * fps), self._max_frames)

    def spread_frames(self, timeline: Timeline, count: int) -> Sequence[int]:
        first, last = 0, timeline.frames - 1
        if timeline.duration - 2 > self._max_frames / self.video_fps:  # long clips skip a second at each end
            inner = int(timeline.fps), min(last, int(timeline.frames - timeline.fps))
            first, last = inner if inner[1] - inner[0] + 1 >= count else (first, last)
        return [int(index) for index in np.linspace(first, last, count)]

    def plan_video(self, clip: Clip, options: Options) -> MediaPlan:
        from num2words import num2words  # here, as the registry imports every family

        edge = _longest_edge(options.get("size", self._frame_size))
        scaled, square = _scaled(clip.video.width, clip.video.height, edge), (self._tile, self._tile)
        # These words are the model's prompt format.
        pieces: list[str | Slot] = [
            f"You are provided the following series of {num2words(len(clip.times))} frames "
            f"from a {timedelta(seconds=int(clip.duration))} [H:MM:SS] video.\n"
        ]
        for time in clip.times:
            pieces += [f"\nFrame from {int(time // 60):02d}:{int(time % 60):02d}:", *self._overview()]

        def cut() -> Iterator[Pixels]:
            return (self._resize(frame, scaled, square)[None] for frame in clip.decode())

        notes = _stretch_notes((clip.video.width, clip.video.height), square)
        return MediaPlan([*pieces, "\n\n"], square, cut, recipe=scaled, notes=notes)


def _stretch_notes(source: tuple[int, int], size: tuple[int, int]) -> tuple[str, ...]:
    stretch = source[0] * size[1] / (source[1] * size[0])
    if 1 / _ORDINARY_STRETCH <= stretch <= _ORDINARY_STRETCH:
        return ()
    return (
        f"{source[0]}x{source[1]} is stretched to {size[0]}x{size[1]}; cut it up or pad it to keep its shape",
    )


def _longest_edge(size: Any) -> int:
    edge = checks.mapping("size", size, ["longest_edge"]).get("longest_edge")
    return checks.integer("size.longest_edge", edge, 1, _LARGEST_EDGE)


def _scaled(width: int, height: int, edge: int) -> tuple[int, int]:
    """The long side becomes `edge`, upward too. The short one is truncated, then raised to even."""
    short = int(edge / (width / height)) if width >= height else int(edge * (width / height))
    short = max(1, short + short % 2)
    return (edge, short) if width >= height else (short, edge)


def _stretched(width: int, height: int, tile: int) -> tuple[int, int]:
    """The long side grows to whole tiles, the short one in proportion and then to whole tiles too."""
    long = math.ceil(max(width, height) / tile) * tile
    short = int(long / (width / height)) if width >= height else int(long * (width / height))
    short = max(1, math.ceil(short / tile)) * tile
    return (long, short) if width >= height else (short, long)
