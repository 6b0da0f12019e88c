"""A GGUF model, with the small files that its fields stand for. The original gives what they lack."""

import json
from collections.abc import Mapping
from pathlib import Path

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint, Json, reading
from foveal.loader.gguf import vocabulary
from foveal.loader.gguf.files import GgufFiles, is_named_for
from foveal.loader.gguf.header import Header, read_header
from foveal.loader.gguf.layout import GgufLayout
from foveal.loader.gguf.originals import find_original, gives
from foveal.loader.gguf.settings import GgufSettings, layouts_for
from foveal.loader.tensors import StoredTensor
from foveal.options.engine import EngineConfig
from foveal.utils.notices import notice_once

_TOKENIZER = "tokenizer.json"
_REMEDY = (
    "Name the checkpoint that it was made from in tokenizer= (--tokenizer); only its small files are read."
)


class GgufCheckpoint(Checkpoint):
    def __init__(self, config: EngineConfig, files: GgufFiles, layouts: Mapping[str, GgufLayout]) -> None:
        self.name, self.folder, self._hub = config.model, files.place.folder, None
        self._overrides, self._tokenizer = config.hf_overrides or {}, config.tokenizer
        self._files, self.commit = files, files.place.commit
        decoder = read_header(files.decoder)
        tower = read_header(files.tower) if files.tower else None
        with reading(f"{decoder.name} or {tower.name}" if tower else decoder.name):
            layouts = layouts_for(decoder, layouts)
            wants_tower = any(each.tower and each.tower.suits(decoder) for each in layouts.values())
            if tower and not files.is_its_tower and not wants_tower:  # it is another model's
                tower, self._files = None, files._replace(tower=[])
            settings = GgufSettings(decoder, tower, layouts)
            if tower and not files.is_its_tower and not self.commit:  # a repository's files belong together
                _check_names(decoder, tower)
            if not tower and config.mmproj is None and wants_tower:
                notice_once(
                    f"{self.name} takes only text, as no mmproj file beside it is its own. See mmproj=."
                )
            self._stated, layout = settings.config, settings.layout
            self._original = self._find_original(decoder.fields)
            self._make_small_files(decoder.fields, settings)
            self._tensors: dict[str, StoredTensor] = {
                **layout.decoder.tensors(decoder, self._stated.text, layout.prefix)
            }
            if tower and layout.tower:
                self._tensors |= layout.tower.tensors(tower, self._own["config.json"]["vision_config"])

    def _make_small_files(self, fields: Json, settings: GgufSettings) -> None:
        original, template = self._original, fields.get("tokenizer.chat_template")
        published = original.json("config.json") if original else {}
        if original and (reason := settings.disagreement(published) or _other_token(fields, original)):
            raise CheckpointError(f"{self.name} was not made from {original.name}, whose {reason}. {_REMEDY}")
        generation = vocabulary.generation_settings(fields, settings.layout.decoder.stop_tokens)
        self._own: dict[str, Json] = {
            "config.json": settings.completed(published),
            "generation_config.json": _completed(generation, original),
            "chat_template.json": {"chat_template": template} if template else {},
        }
        if pooling := self._stated.pooling:
            self._own["1_Pooling/config.json"] = {"pooling_mode": pooling}
        self.has_own_template, self.start_id = bool(template), vocabulary.start_id(fields)
        self._tokenizer_file = b""  # as UTF-8, which is far smaller than the header's lists of strings
        is_whole = _TOKENIZER not in self._stated.missing.values()
        # A file has less of a SentencePiece vocabulary's rules than its original has.
        is_lesser = fields.get("tokenizer.ggml.model") != "gpt2" and original and original.has(_TOKENIZER)
        if is_whole and not is_lesser and self.vocabulary is self:
            self._own["tokenizer_config.json"] = vocabulary.tokenizer_settings(fields)
            self._tokenizer_file = vocabulary.tokenizer_file(fields).encode()

    def _find_original(self, fields: Json) -> Checkpoint | None:
        """The one that was named, or else one that has what the file lacks."""
        missing = self._stated.missing
        lacking = {**missing, **self._stated.wished}
        what = ", ".join(lacking)
        if self.vocabulary is not self:
            if absent := next((file for file in missing.values() if not gives(self.vocabulary, file)), None):
                raise CheckpointError(
                    f"{self.name} lacks {what}, and {self._tokenizer} has no {absent}. {_REMEDY}"
                )
            return self.vocabulary
        if not lacking:
            return None
        cause = ""
        try:
            if found := find_original(self._files.place, fields, lacking.values()):
                notice_once(f"{self.name} lacks {what}. The small files of {found.name} supply that.")
                return found
        except CheckpointError as error:
            cause = f" It names an original, but {error}"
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
        is_own = bool(self._own.get(file)) or (file == _TOKENIZER and bool(self._tokenizer_file))
        return is_own or (self._original is not None and self._original.has(file))

    def text(self, file: str) -> str | None:
        if self._own.get(file):
            return json.dumps(self._own[file])
        if file == _TOKENIZER and self._tokenizer_file:
            return self._tokenizer_file.decode()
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


def _check_names(decoder: Header, tower: Header) -> None:
    """A tower of the right width loads with any decoder, and then shows it noise."""
    own = [decoder.name, *(decoder.fields.get(f"general.{key}") for key in ("name", "base_model.0.name"))]
    if not is_named_for([tower.name, tower.fields.get("general.name")], own):
        raise CheckpointError(
            f"{tower.name} is named for another model than {decoder.name}. If it is this model's tower, "
            'name it in mmproj= (--mmproj). Otherwise name the right one there, or "" for none.'
        )


def _other_token(fields: Json, original: Checkpoint) -> str | None:
    tokenizer = original.json(_TOKENIZER)
    token = vocabulary.first_difference(fields, tokenizer) if tokenizer else None
    return None if token is None else f"token {token!r} has another id"


def _completed(generation: Json, original: Checkpoint | None) -> Json:
    published = original.json("generation_config.json") if original else {}
    stops = published.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [stops]
    return {**published, **generation, "eos_token_id": [*generation["eos_token_id"], *stops]}
