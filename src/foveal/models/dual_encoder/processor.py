"""A picture or a text is one unit, which becomes one row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from foveal.core.units import Modality, Pixels
from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.media.image import Image
from foveal.media.resize import Filter, filter_of, resize
from foveal.models.dual_encoder.config import CLIP, SIGLIP, tower_settings
from foveal.options import checks
from foveal.prompt.processor import MediaPlan, Options, Processor, Slot, TextPlan
from foveal.tokenizer.added_tokens import named_token
from foveal.tokenizer.tokenizer import Tokenizer

_MOST_PATCHES = 4096
_LONGEST_SHAPE = 32  # Of a longer strip only the middle is resized, or it could grow to gigabytes.


class _DualProcessor(Processor):
    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {"image": ["<image>"]}
    has_text_tower = True
    _defaults: ClassVar[Json] = SIGLIP
    _default_filter: ClassVar[Filter] = "bicubic"
    _last_token: ClassVar[str] = "pad_token"  # the name of that which fills or ends a text

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._settings = checkpoint.processor_settings(required=True)
        self._filter = filter_of(self._settings, self._default_filter)
        vision = tower_settings(checkpoint, self._defaults, "vision")
        self._patch: int = vision["patch_size"]
        self._side: int = vision["image_size"]
        self._positions: int = tower_settings(checkpoint, self._defaults, "text")["max_position_embeddings"]
        self._last = named_token(checkpoint.vocabulary, self._last_token)
        # SigLIP 2 was trained on lower case, which its tokenizer.json does not say.
        self.lowers_case = checkpoint.vocabulary.json("tokenizer_config.json").get("do_lower_case", False)

    def plan_text(self, token_ids: Sequence[int], tokenizer: Tokenizer) -> TextPlan:
        """SigLIP reads its vector at the last position, and attends to the padding before it."""
        padding = [tokenizer.id_of(self._last)] * (self._positions - len(token_ids))
        return TextPlan({"token_ids": np.array([*token_ids, *padding], np.int64)}, self._positions)

    def _stretched(self, image: Image, size: tuple[int, int]) -> MediaPlan:
        def cut() -> Iterator[Pixels]:
            yield resize(image.decode(), size, self._filter)[None]

        cost = (size[0] // self._patch) * (size[1] // self._patch)
        return MediaPlan([Slot(self._last, (1, 1), cost)], size, cut, recipe=size)

    def _check_square(self, name: str) -> None:
        size = self._settings.get(name, 224)
        if size not in (self._side, {"height": self._side, "width": self._side}):
            raise CheckpointError(
                f"The processor's {name} is {size}, but the tower reads {self._side} a side."
            )


class SiglipProcessor(_DualProcessor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._check_square("size")

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        return self._stretched(image, (self._side, self._side))


class NaflexProcessor(_DualProcessor):
    """A picture keeps its shape, at the largest size that a number of patches allows."""

    options = frozenset({"max_num_patches"})
    costly_options = options
    size_hint = "max_num_patches"
    _default_filter = "bilinear"

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        wanted = {"max_num_patches": 256, **self._settings, **options}["max_num_patches"]
        most = checks.integer("max_num_patches", wanted, 1, _MOST_PATCHES)

        def grid(scale: float) -> list[int]:
            return [max(1, math.ceil(side * scale / self._patch)) for side in (image.width, image.height)]

        # The bounds and the precision decide borderline sizes, so they are those of the reference.
        fits, exceeds = 1e-6, 100.0
        while exceeds - fits >= 1e-5:
            middle = (fits + exceeds) / 2
            fits, exceeds = (middle, exceeds) if math.prod(grid(middle)) <= most else (fits, middle)
        columns, rows = grid(fits)
        return self._stretched(image, (columns * self._patch, rows * self._patch))


class ClipProcessor(_DualProcessor):
    """The short side is scaled, and the square in the middle is kept."""

    _defaults = CLIP
    _last_token = "eos_token"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._check_square("crop_size")
        size = self._settings.get("size", 224)
        self._edge: int = size if isinstance(size, int) else size["shortest_edge"]
        if self._edge < self._side or self._settings.get("do_center_crop") is False:
            raise CheckpointError("The processor must crop, and its size must be at least its crop_size.")

    def plan_text(self, token_ids: Sequence[int], tokenizer: Tokenizer) -> TextPlan:
        """The vector is that of the first end token, which sees nothing after it."""
        end = tokenizer.id_of(self._last)
        length = token_ids.index(end) + 1 if end in token_ids else len(token_ids)
        cost = length + length**2 // 8  # Each token has its own copy of the keys that it sees.
        return TextPlan({"token_ids": np.array(token_ids[:length], np.int64)}, cost)

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        sides, side = (image.width, image.height), self._side
        short = min(sides)
        skip_x, skip_y = (max(0, each - _LONGEST_SHAPE * short) // 2 for each in sides)
        width = int(self._edge * (image.width - 2 * skip_x) / short)
        height = int(self._edge * (image.height - 2 * skip_y) / short)
        left, top = (width - side) // 2, (height - side) // 2

        def cut() -> Iterator[Pixels]:
            middle = image.decode()[skip_y : image.height - skip_y, skip_x : image.width - skip_x]
            pixels = resize(np.ascontiguousarray(middle), (width, height), self._filter)
            yield pixels[None, top : top + side, left : left + side]

        x, y = ((1 - side / self._edge * short / each) / 2 for each in sides)
        slot = Slot(self._last, (1, 1), (side // self._patch) ** 2 + 1, (x, y, 1 - x, 1 - y))
        return MediaPlan([slot], (side, side), cut, recipe=side)
