"""Makes a family for one checkpoint, from what transformers knows of its type."""

from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from foveal.errors import CheckpointError
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint, Json, reading
from foveal.models.decoders.by_type import DECODERS
from foveal.models.family import Family, Model
from foveal.models.generic.architecture import Renames, blaming, config_of, hf, processor_of, skeleton_of
from foveal.models.generic.processor import GenericProcessor
from foveal.models.generic.tower import Tower, Wiring
from foveal.parsers.by_model import DOCUMENT_FORMATS
from foveal.utils.notices import notice_once


def generic_family(checkpoint: Checkpoint) -> Family | None:
    """None if transformers has no vision-language model of the checkpoint's type."""
    if (config := config_of(checkpoint, hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)) is None:
        return None
    parts = _Parts(checkpoint, config)
    return Family(
        lambda _: parts.processor,
        lambda _, weights: parts.load(weights),
        Renames(parts.skeleton),
        has_cuda_kernels=False,
        document_format=parts.document_format,
        runs_on_shapes=False,
    )


class _Parts:
    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        self._checkpoint, self._config = checkpoint, config
        self._text = _decoder_settings(checkpoint, config)
        self.skeleton = skeleton_of(config)
        self.document_format = DOCUMENT_FORMATS.get(config.model_type)
        self._wiring: Wiring | None = None

    @cached_property
    def processor(self) -> GenericProcessor:
        self._checkpoint.processor_settings(required=True)
        processor = GenericProcessor(processor_of(self._checkpoint), self.skeleton)
        processor.typed_tokens = self.document_format.prompt_tokens if self.document_format else ()
        return processor

    def load(self, weights: Weights) -> Model:
        name = self._checkpoint.name
        with blaming("run its tower on foveal's ops"):
            tower = Tower(skeleton_of(self._config), self.processor, weights)
            wiring = self._wiring = self._wiring or tower.wiring()
        text = dict(self._text)
        if text.get("use_bidirectional_attention") in (None, False, "vision"):
            text["use_bidirectional_attention"] = "vision" if wiring.sees_spans else None
        with reading("config.json"):
            decoder = DECODERS[text["model_type"]].load(text, tower.body, tower.head)
        if wiring.sees_spans and not decoder.sees_spans:
            raise CheckpointError(
                f"An image's tokens see each other, which {text['model_type']} does not support."
            )
        if wiring.planes > decoder.config.depth + 1:
            raise CheckpointError(f"The tower has features for more than {decoder.config.depth} layers.")
        decoder.config = replace(decoder.config, logit_scale=wiring.logit_scale, logit_cap=wiring.logit_cap)
        notice_once(
            f"{name} runs with transformers' processor and tower. `foveal verify {name}` checks its answers."
        )
        return Model(decoder, tower, wiring.planes)


def _decoder_settings(checkpoint: Checkpoint, config: Any) -> Json:
    text = config.get_text_config(decoder=True)
    if text.model_type not in DECODERS or config.is_encoder_decoder:
        raise CheckpointError(
            f"{checkpoint.name} has a decoder of the type {text.model_type}, which is not supported "
            f"(supported: {', '.join(DECODERS)})."
        )
    known = DECODERS[text.model_type].settings | {field.name for field in fields(hf.PreTrainedConfig)}
    for field in fields(text):
        if field.name not in known and (value := getattr(text, field.name)) != field.default:
            raise CheckpointError(
                f"The setting {field.name}={value!r} of {text.model_type} is not supported."
            )
    # transformers ignores the keys that the class does not declare, so the decoder must not see them.
    declared = {field.name for field in fields(text)} | {"model_type", "head_dim", "per_layer_config"}
    settings = {name: value for name, value in text.to_dict().items() if name in declared}
    return settings | {"tie_word_embeddings": bool(getattr(config, "tie_word_embeddings", False))}
