"""One unit for an image, sized and placed much as Qwen2-VL's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from foveal.core.units import Modality, Pixels, Positions
from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.media.image import Image
from foveal.media.resize import filter_of, resize
from foveal.models.qwen_vl.config import PAIR
from foveal.models.qwen_vl.positions import grid_positions
from foveal.models.qwen_vl.sizes import Limits, fitted
from foveal.prompt.processor import MediaPlan, Options, Placed, Processor, Slot

_START, _END, _IMAGE = "<|begin_of_image|>", "<|end_of_image|>", "<|image|>"
_TOWER_DEFAULTS = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "out_hidden_size": 1536,
    "num_heads": 16,
    "hidden_act": "silu",
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "patch_size": 14,
    "spatial_merge_size": 2,
}


def tower_settings(config: Json) -> Json:
    return {**_TOWER_DEFAULTS, **(config.get("vision_config") or {})}


class GlmOcrProcessor(Processor):
    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {"image": [_IMAGE]}
    chat_markers: ClassVar[Mapping[Modality, str]] = {"image": _START + _IMAGE + _END}
    options = frozenset({"min_pixels", "max_pixels", "size"})
    costly_options = options
    size_hint = "max_pixels"
    area_weight = PAIR
    low_detail: ClassVar[Options] = {"max_pixels": PAIR * 448 * 448}
    control_tokens = (_START, _END, _IMAGE)
    stop_tokens = ("<|endoftext|>", "<|user|>")

    def __init__(self, checkpoint: Checkpoint) -> None:
        tower, settings = tower_settings(checkpoint.config), checkpoint.processor_settings(required=True)
        self._patch_size, self._merge = tower["patch_size"], tower["spatial_merge_size"]
        expected = {"patch_size": self._patch_size, "merge_size": self._merge, "temporal_patch_size": PAIR}
        for name, value in expected.items():
            if settings.get(name, value) != value:
                raise CheckpointError(
                    f"The processor's {name} is {settings[name]}, but the tower's is {value}."
                )
        self._filter = filter_of(settings, "bicubic")
        self._limits = Limits(112 * 112, 28 * 28 * 15000).with_settings(settings)

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        """An image counts as a pair of frames, so the limits are on twice its area."""
        step = self._patch_size * self._merge
        growth = max(1, step / min(image.width, image.height))
        limits = self._limits.with_size(options).with_pixels(options)
        size = fitted(int(image.width * growth), int(image.height * growth), step, limits, PAIR)
        rows, columns = size[1] // step, size[0] // step

        def cut() -> Iterator[Pixels]:
            yield resize(image.decode(), size, self._filter)[None]

        return MediaPlan(
            [Slot(_IMAGE, (rows, columns), rows * columns * self._merge**2)], size, cut, recipe=size
        )

    def positions(self, length: int, items: Sequence[Sequence[Placed]]) -> Positions:
        return grid_positions(length, items)
