"""A GGUF model, with the small files that its fields stand for. The original gives what they lack."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint, Json, reading
from foveal.loader.gguf import vocabulary
from foveal.loader.gguf.decoder_tensors import decoder_tensors
from foveal.loader.gguf.files import Files
from foveal.loader.gguf.header import read_header
from foveal.loader.gguf.settings import PIXELS, config_of, disagreement, has_towers, stated_in
from foveal.loader.gguf.tower_tensors import tower_tensors
from foveal.loader.tensors import StoredTensor
from foveal.utils.notices import notice_once

if TYPE_CHECKING:
    from foveal.options.engine import EngineConfig

_TOKENIZER = "tokenizer.json"
_REMEDY = (
    "Name the checkpoint that it was made from in tokenizer= (--tokenizer); only its small files are read."
)


class GgufCheckpoint(Checkpoint):
    def __init__(self, config: "EngineConfig", files: Files) -> None:
        self.name, self.folder, self._hub = config.model, files.place.folder, None
        self._overrides, self._tokenizer = config.hf_overrides or {}, config.tokenizer
        self._files, self.commit = files, files.place.commit
        decoder, tower = read_header(files.decoder), read_header(files.tower) if files.tower else None
        fields, template = decoder.fields, decoder.fields.get("tokenizer.chat_template")
        with reading(f"{decoder.name} or {tower.name}" if tower else decoder.name):
            if tower and not files.is_its_tower and not has_towers(decoder):  # it is another model's
                tower, self._files = None, files._replace(tower=[])
            self._stated = stated = stated_in(decoder, tower)
            if not tower and config.mmproj is None and has_towers(decoder):
                notice_once(
                    f"{self.name} takes only text, as no mmproj file beside it is its own. See mmproj=."
                )
            has_video = stated.projector == "idefics3" and "<video>" in (template or "")
            self._original = original = self._find_original(
                {"its video settings": PIXELS} if has_video else {}
            )
            published = original.json("config.json") if original else {}
            if original and (reason := disagreement(stated, published) or _other_token(fields, original)):
                raise CheckpointError(
                    f"{self.name} was not made from {original.name}, whose {reason}. {_REMEDY}"
                )
            settings = config_of(stated, published)
            generation = vocabulary.generation_settings(fields)
            self._own: dict[str, Json] = {
                "config.json": settings,
                "generation_config.json": _completed(generation, original),
                "chat_template.json": {"chat_template": template} if template else {},
            }
            self.has_own_template = bool(template)
            self._has_vocabulary = _TOKENIZER not in stated.missing.values()
            if self._has_vocabulary:
                self._own["tokenizer_config.json"] = vocabulary.tokenizer_settings(fields)
            self._tensors: dict[str, StoredTensor] = {**decoder_tensors(decoder, stated.text, stated.prefix)}
            if tower and stated.projector:
                self._tensors |= tower_tensors(tower, stated.projector, settings["vision_config"])

    def _find_original(self, wished: Mapping[str, str]) -> Checkpoint | None:
        """The one that was named, or else one that has what the file lacks. `wished` may stay lacking."""
        missing = self._stated.missing
        lacking = {**missing, **wished}
        what = ", ".join(lacking)
        if self.vocabulary is not self:
            if absent := next((file for file in missing.values() if not _has(self.vocabulary, file)), None):
                raise CheckpointError(
                    f"{self.name} lacks {what}, and {self._tokenizer} has no {absent}. {_REMEDY}"
                )
            return self.vocabulary
        if not lacking:
            return None
        cause = ""
        try:
            for candidate in _candidates(self._files.place):
                if all(_has(candidate, file) for file in ("config.json", *lacking.values())):
                    notice_once(f"{self.name} lacks {what}. The small files of {candidate.name} supply that.")
                    return candidate
        except CheckpointError as error:
            cause = f" Its card names an original, but {error}"
        if missing:
            raise CheckpointError(f"{self.name} lacks {what}.{cause} {_REMEDY}")
        notice_once(f"{self.name} lacks {what}, and so takes only images.{cause} {_REMEDY}")
        return None

    @property
    def is_here(self) -> bool:
        original = self._original
        return all(path.is_file() for path in self.weight_files()) and (not original or original.is_here)

    @property
    def is_quantized(self) -> bool:
        return True

    def has(self, file: str) -> bool:
        is_own = bool(self._own.get(file)) or (file == _TOKENIZER and self._has_vocabulary)
        return is_own or (self._original is not None and self._original.has(file))

    def text(self, file: str) -> str | None:
        if self._own.get(file):
            return json.dumps(self._own[file])
        if file == _TOKENIZER and self._has_vocabulary:  # read again, so as not to keep it in memory
            with reading(f"The vocabulary of {self.name}"):
                return vocabulary.tokenizer_file(read_header(self._files.decoder).fields)
        if file == "processor_config.json" and self.has_own_template:  # whose template would come first
            return None
        return self._original.text(file) if self._original else None

    def file(self, name: str) -> Path:
        return (self._original or self._files.place).file(name)

    def processor_settings(self, part: str = "image_processor", *, required: bool = False) -> Json:
        published = self._original.processor_settings(part) if self._original and self._files.tower else {}
        return {**published, **self._stated.pixels} if part == "image_processor" else published

    def weight_files(self) -> list[Path]:
        return [*self._files.decoder, *self._files.tower]

    def tensors(self) -> Mapping[str, StoredTensor]:
        return self._tensors


def _has(checkpoint: Checkpoint, file: str) -> bool:
    return checkpoint.processor_source is not None if file == PIXELS else checkpoint.has(file)


def _candidates(place: Checkpoint) -> Iterator[Checkpoint]:
    """The folder itself, and then the model that its card names as its base.

    The file's own `general.base_model` is no help: it is the base of the original.
    """
    yield place
    if place.has("README.md"):
        from huggingface_hub import metadata_load
        from yaml import YAMLError

        try:
            named = (metadata_load(place.file("README.md")) or {}).get("base_model")
        except (YAMLError, ValueError):
            return
        match [named] if isinstance(named, str) else named:
            case [str(name)] if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
                yield Checkpoint(name)


def _other_token(fields: Json, original: Checkpoint) -> str | None:
    tokenizer = original.json(_TOKENIZER)
    token = vocabulary.first_difference(fields, tokenizer) if tokenizer else None
    return None if token is None else f"token {token!r} has another id"


def _completed(generation: Json, original: Checkpoint | None) -> Json:
    published = original.json("generation_config.json") if original else {}
    stops = published.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [stops]
    return {**published, **generation, "eos_token_id": [*generation["eos_token_id"], *stops]}
