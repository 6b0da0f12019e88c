"""Finds the family of a GGUF model, and makes its config.json from the files' fields and the original's."""

from collections.abc import Mapping

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json
from foveal.loader.gguf.config import fields_under
from foveal.loader.gguf.header import Header
from foveal.loader.gguf.layout import GgufLayout
from foveal.loader.gguf.vocabulary import has_whole_vocabulary


def layouts_for(decoder: Header, layouts: Mapping[str, GgufLayout]) -> dict[str, GgufLayout]:
    """Those that read this decoder, by transformers' names for their architectures."""
    fields, kind = decoder.fields, decoder.fields.get("general.type", "model")
    if decoder.architecture == "clip":
        raise CheckpointError(f"{decoder.name} holds only a tower. Name the model's other GGUF file.")
    if kind != "model":
        raise CheckpointError(f"{decoder.name} holds no model, but is of the type {kind!r}.")
    known = sorted({name for layout in layouts.values() for name in layout.architectures})
    if decoder.architecture not in known:
        raise CheckpointError(
            f"{decoder.name} has the architecture {decoder.architecture!r}, which is not read from GGUF "
            f"(supported: {', '.join(known)}). Use the model's safetensors."
        )
    is_rotated = any("hadamard" in key for key in fields)
    if is_rotated or fields.get(f"{decoder.architecture}.attention.causal") is False:
        raise CheckpointError(
            f"{decoder.name} has rotated weights or attends both ways, which is not supported."
        )
    return {name: layout for name, layout in layouts.items() if decoder.architecture in layout.architectures}


class GgufSettings:
    def __init__(self, decoder: Header, tower: Header | None, layouts: Mapping[str, GgufLayout]) -> None:
        self._architecture = _chosen(decoder, tower, layouts)
        self.layout = layouts[self._architecture]
        self.config = self.layout.decoder.read_config(decoder)
        if tower and self.layout.tower:
            self.layout.tower.read_config(fields_under(tower.fields, "clip.vision."), decoder, self.config)
            self.layout.tower.check_fields(tower)
        if not has_whole_vocabulary(decoder.fields):
            self.config.missing["the rules of its tokenizer"] = "tokenizer.json"

    def disagreement(self, original: Json) -> str | None:
        """A size that shows the original to be another model."""
        text, tower = original.get("text_config") or original, self.layout.tower
        for name in ("hidden_size", "num_hidden_layers", "num_attention_heads"):
            if text.get(name) not in (None, self.config.text[name]):
                return f"{name} is {text[name]}, not {self.config.text[name]}"
        return tower.disagreement(self.config, original.get("vision_config") or {}) if tower else None

    def completed(self, original: Json) -> Json:
        outer = {key: value for key, value in original.items() if key != "quantization_config"}
        text = self.layout.decoder.completed(self.config.text, outer.get("text_config") or outer)
        own = {**self.config.outer, "architectures": [self._architecture]}
        if not self.layout.tower:
            return {**text, **own}
        own |= {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
        own["vision_config"] = {**outer.get("vision_config", {}), **own.get("vision_config", {})}
        return self.layout.tower.completed(outer | own, self.config)


def _chosen(decoder: Header, tower: Header | None, layouts: Mapping[str, GgufLayout]) -> str:
    by_projector = {layout.tower and layout.tower.projector: name for name, layout in layouts.items()}
    if tower is None:
        if None not in by_projector:
            raise CheckpointError(f"{decoder.name} needs its tower. Name that in mmproj= (--mmproj).")
        return by_projector[None]
    projector = tower.fields.get("clip.vision.projector_type") or tower.fields.get("clip.projector_type")
    if projector is None:
        raise CheckpointError(f"{tower.name} holds no vision tower. Name one in mmproj= (--mmproj).")
    tower_width = tower.fields.get("clip.vision.projection_dim")
    width = decoder.fields[f"{decoder.architecture}.embedding_length"]
    if projector not in by_projector or tower_width != width:
        raise CheckpointError(
            f"{tower.name} is a {projector} tower for a width of {tower_width}, which is not "
            f"supported with {decoder.name}, a {decoder.architecture} of width {width}. "
            'Name its own in mmproj= (--mmproj), or "" for none.'
        )
    return by_projector[projector]
