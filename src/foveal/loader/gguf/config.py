"""What GGUF's fields say, under the names of config.json, and what they leave out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json

PIXELS = "preprocessor_config.json"
_LARGEST_SIZE = 1 << 20  # tables are made from some sizes before the tensors can confirm them


@dataclass
class GgufConfig:
    text: dict[str, Any] = field(default_factory=dict)
    vision: dict[str, Any] = field(default_factory=dict)
    outer: dict[str, Any] = field(default_factory=dict)  # at the top of the config
    pixels: dict[str, Any] = field(default_factory=dict)  # the image processor's settings
    pooling: str | None = None  # as sentence-transformers names it
    missing: dict[str, str] = field(default_factory=dict)  # what is not stated, and the file that has it
    wished: dict[str, str] = field(default_factory=dict)  # the same, for what only video needs


def fields_under(fields: Json, prefix: str) -> dict[str, Any]:
    own = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
    for key, value in own.items():
        if (
            isinstance(value, int)
            and value > _LARGEST_SIZE
            and not key.endswith(("context_length", "pixels"))
        ):
            raise ValueError(f"{prefix}{key} is {value}")
    return own


def refuse_unread(file: str, prefix: str, fields: Json, neutral: Mapping[str, Collection[object]]) -> None:
    """`neutral` has the values with which a field changes nothing. If it lists none, that holds for all."""
    for key, value in sorted(fields.items()):
        if key not in neutral or (neutral[key] and value not in neutral[key]):
            raise CheckpointError(
                f"{file} sets {prefix}{key} to {str(value)[:60]}, which is not supported. "
                "Take another file of this model, or its safetensors."
            )
