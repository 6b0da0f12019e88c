"""Finds the checkpoint that a GGUF model was made from, whose small files give what the model's lack."""

import re
from collections.abc import Collection, Iterator

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.loader.gguf.config import PIXELS

_ON_HUB = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)/?")


def gives(checkpoint: Checkpoint, file: str) -> bool:
    if file == "config.json":  # beside GGUF files, it often has only the model's type
        return any(key in checkpoint.json(file) for key in ("hidden_size", "text_config", "vision_config"))
    return checkpoint.processor_source is not None if file == PIXELS else checkpoint.has(file)


def find_original(place: Checkpoint, fields: Json, files: Collection[str]) -> Checkpoint | None:
    """The first that has these files. If one that is named cannot be opened, and none has them, it raises."""

    def suffices(candidate: Checkpoint) -> bool:
        return candidate.has("config.json") and all(gives(candidate, file) for file in files)

    if suffices(place):
        return place
    errors = []
    for name in dict.fromkeys(_named_bases(place, fields)):
        try:
            if suffices(candidate := Checkpoint(name)):
                return candidate
        except CheckpointError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def _named_bases(place: Checkpoint, fields: Json) -> Iterator[str]:
    """The card's comes first, since the file's may be the original's own base."""
    is_merged = fields.get("general.base_model.count", 1) > 1
    for named in (_base_in_card(place), None if is_merged else fields.get("general.base_model.0.repo_url")):
        if match := _ON_HUB.fullmatch(str(named)):
            yield match[1]


def _base_in_card(place: Checkpoint) -> object:
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    try:
        card = metadata_load(place.file("README.md")) if place.has("README.md") else None
    except (CheckpointError, YAMLError, ValueError):
        return None
    named = (card or {}).get("base_model")
    return named[0] if isinstance(named, list) and len(named) == 1 else named
