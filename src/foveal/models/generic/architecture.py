"""What transformers knows of a checkpoint before any weight is read. No remote code is ever run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as CLASSES

from foveal.errors import CheckpointError, FovealError
from foveal.loader.checkpoint import Checkpoint

hf: Any = transformers  # its automatic classes are untyped


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """transformers raises errors of every kind for a checkpoint that it cannot take."""
    try:
        yield
    except (FovealError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot {what}: {type(error).__name__}: {error}".strip()
        ) from error


@contextmanager
def quietly() -> Iterator[None]:
    """For calls whose warnings are about our use of transformers, and would not help a user."""
    verbosity = hf.logging.get_verbosity()
    hf.logging.set_verbosity_error()
    try:
        yield
    finally:
        hf.logging.set_verbosity(verbosity)


def config_of(checkpoint: Checkpoint, auto: Any) -> Any:
    """From our copy of config.json, which has the overrides. None if the mapping `auto` lacks its type."""
    fields, known = copy.deepcopy(dict(checkpoint.config)), hf.CONFIG_MAPPING
    # Some checkpoints state the type that theirs was derived from, and so only their class tells.
    classes = {str(name).lower() for name in fields.get("architectures") or ()}
    types = [kind for kind, name in CLASSES.items() if name.lower() in classes]
    if len(types) == 1 and str(fields.get("model_type")) in CLASSES:
        fields["model_type"] = types[0]
    if str(fields.get("model_type")) not in known or known[fields["model_type"]] not in auto:
        return None
    fields.pop("quantization_config", None)  # which our loader follows
    with blaming(f"read config.json of {checkpoint.name}"):
        return known[fields["model_type"]].from_dict(fields)


def processor_of(checkpoint: Checkpoint) -> Any:
    local = {"trust_remote_code": False, "local_files_only": True}
    source, vocabulary = checkpoint.processor_source or checkpoint, checkpoint.vocabulary
    with blaming(f"load the processor of {checkpoint.name}"):
        processor = hf.AutoProcessor.from_pretrained(source.folder, **local)
        if vocabulary is not source:
            processor.tokenizer = hf.AutoTokenizer.from_pretrained(vocabulary.folder, **local)
    return processor


def skeleton_of(config: Any) -> Any:
    """The whole model on the meta device, where its tensors have shapes and no values."""
    with blaming(f"build a model of the type {config.model_type}"), torch.device("meta"):
        auto = hf.AutoModelForImageTextToText
        return auto.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False).eval()


class Renames:
    """From the name of a tensor or a layer in a checkpoint or an adapter to its name in the model."""

    def __init__(self, skeleton: Any) -> None:
        transforms = get_model_conversion_mapping(skeleton)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._prefix: str = skeleton.base_model_prefix
        self._known = dict.fromkeys(skeleton.state_dict(), True)

    def __call__(self, name: str) -> str:
        if any(own in self._known for own in (name, name.rstrip("."), f"{name}weight")):
            return name
        renamed: str = rename_source_key(name, self._renamings, [], self._prefix, self._known)[0]
        return renamed
