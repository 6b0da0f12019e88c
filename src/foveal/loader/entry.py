"""The one way in: it finds a model's format, and opens it with that format's reader."""

from foveal.loader.checkpoint import Checkpoint
from foveal.loader.gguf.files import find_files
from foveal.options.engine import EngineConfig


def open_checkpoint(config: EngineConfig, commit: str | None = None) -> Checkpoint:
    found = find_files(config, commit)
    if isinstance(found, Checkpoint):
        return found
    from foveal.loader.gguf.checkpoint import GgufCheckpoint  # other models do without the gguf package

    return GgufCheckpoint(config, found)
