"""What GGUF's fields say, under the names of config.json, and what they leave out."""

from dataclasses import dataclass, field
from typing import Any

from foveal.loader.checkpoint import Json

PIXELS = "preprocessor_config.json"
_LARGEST_SIZE = 1 << 20  # tables are made from some sizes before the tensors can confirm them


@dataclass
class GgufConfig:
    text: dict[str, Any] = field(default_factory=dict)
    vision: dict[str, Any] = field(default_factory=dict)
    outer: dict[str, Any] = field(default_factory=dict)  # at the top of the config
    pixels: dict[str, Any] = field(default_factory=dict)  # the image processor's settings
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
