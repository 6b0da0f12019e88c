"""The one way in: it finds a model's format, and opens it with that format's reader."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from foveal.errors import CheckpointError, ConfigError
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.gguf.files import GgufFiles, gguf_files
from foveal.loader.gguf.layout import GgufLayout
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.options.engine import EngineConfig


def open_checkpoint(
    config: EngineConfig,
    gguf_layouts: Callable[[], Mapping[str, GgufLayout]],
    found: Checkpoint | GgufFiles | None = None,
) -> Checkpoint:
    """`gguf_layouts` gives the families' own. `found` is from `find_files`, if that was called already."""
    found = found or find_files(config)
    if isinstance(found, Checkpoint):
        return found
    from foveal.loader.gguf.checkpoint import GgufCheckpoint  # other models do without the gguf package

    return GgufCheckpoint(config, found, gguf_layouts())


def find_files(config: EngineConfig, commit: str | None = None) -> Checkpoint | GgufFiles:
    """Reads no weights, and no header."""
    name, wanted = _place_and_choice(config.model)
    place = SafetensorsCheckpoint(name, commit or config.revision, config.hf_overrides, config.tokenizer)
    if wanted is not None or (not place.has_weights and place.listed(".gguf")):
        return gguf_files(place, wanted, config.mmproj)
    if config.mmproj is not None:
        raise ConfigError(f"mmproj applies to a GGUF model, which {config.model} is not.")
    return place


def _place_and_choice(model: str) -> tuple[str, str | None]:
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    if path.is_file():
        if path.suffix in (".safetensors", ".json"):
            raise CheckpointError(f"{model} is one file of a checkpoint. Name its folder.")
        return str(path.parent), path.name
    if not path.is_dir() and ":" in model and "://" not in model:
        place, _, wanted = model.rpartition(":")
        return place, wanted
    # Repositories' names may end in GGUF too, but nobody writes it in lower case there.
    if not path.is_dir() and model.endswith(".gguf"):
        raise CheckpointError(f"There is no file {model}. A GGUF model on the hub is named as REPO:Q4_K_M.")
    return model, None
