"""A model's files as published, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from foveal.errors import CheckpointError, FovealError
from foveal.utils.notices import notice_once

if TYPE_CHECKING:
    from foveal.loader.hub import HubModel
    from foveal.loader.tensors import StoredTensor

Json: TypeAlias = Mapping[str, Any]

_Content = TypeVar("_Content")
# Fields of a decoder that a config may leave out.
_TEXT_FIELDS = (
    "max_position_embeddings",
    "partial_rotary_factor",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "use_sliding_window",
)
_QUANTIZATION_FIELDS = ("quantization_config", "compression_config")
_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"


@contextmanager
def reading(files: str) -> Iterator[None]:
    """Blames `files` for what a field of the wrong kind leads to. No plug-in's code may run within it."""
    try:
        yield
    except FovealError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckpointError(f"{files} lacks or misstates a field: {error!r}") from error


class Checkpoint:
    has_own_template = False  # which then comes before that of a tokenizer that was named for its settings
    start_id: int | None = None  # a token that starts every prompt, whatever the template and tokenizer do

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        overrides: Json | None = None,
        tokenizer: str | None = None,
    ) -> None:
        """Fetches the settings only, so that an unusable model is refused before its weights download."""
        self.name = name
        self._overrides, self._tokenizer = overrides or {}, tokenizer
        local = Path(os.path.expanduser(name))  # noqa: PTH111 - Path fails on an unknown user
        if local.is_dir() and revision is not None:
            raise CheckpointError(f"revision={revision!r} applies to a hub model, but {name} is a folder.")
        self._hub = None if local.is_dir() else _on_hub(name, revision)
        self.folder = self._hub.folder if self._hub else local
        self.commit = self.folder.name if self._hub else None

    @property
    def is_here(self) -> bool:
        """It may have been opened on another machine."""
        return self.folder.is_dir() and self.vocabulary.folder.is_dir()

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization_config)

    @property
    def quantization_config(self) -> Json:
        """Wherever a tool has put it."""
        with reading("config.json"):
            levels = self.config, self.config.get("text_config") or {}
            stated = (level.get(key) for level in levels for key in _QUANTIZATION_FIELDS)
            if settings := next(filter(None, stated), None):
                return dict(settings)
        if settings := self.json("hf_quant_config.json").get("quantization"):
            return {"quant_method": "modelopt", **settings}
        return (settings := self.json("quantize_config.json")) and {"quant_method": "gptq", **settings}

    @property
    def holds_adapter(self) -> bool:
        """Whether a LoRA adapter beside its weights is a part of the model, as it is to transformers."""
        return False

    @cached_property
    def vocabulary(self) -> "Checkpoint":
        """Where the tokenizer's files are."""
        return self if self._tokenizer in (None, self.name) else Checkpoint(str(self._tokenizer))

    @cached_property
    def config(self) -> Json:
        if not self.has("config.json"):
            hint = (
                " It is a LoRA adapter: load its base model, and pass it as lora_request or --lora-modules."
            )
            raise CheckpointError(f"{self.name} has no config.json.{hint if self.holds_adapter else ''}")
        with reading("config.json"):
            return _overridden(self.json("config.json"), self._overrides)

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file() or (self._hub is not None and file in self._hub.files)

    def listed(self, suffix: str) -> list[str]:
        """The files that end so, anywhere in a repository, or at most one level down in a folder."""
        paths = (path for pattern in ("*", "*/*") for path in self.folder.glob(pattern + suffix))
        names = (self._hub and self._hub.files) or [
            str(path.relative_to(self.folder)) for path in paths if path.is_file()
        ]
        return sorted(name for name in names if name.endswith(suffix))

    def json(self, file: str) -> Json:
        """Empty if there is no such file."""
        return self._parsed(file, dict)

    def json_list(self, file: str) -> list[Json]:
        return self._parsed(file, list)

    def _parsed(self, file: str, kind: type[_Content]) -> _Content:
        text = self.text(file)
        try:
            content = kind() if text is None else json.loads(text)
        except ValueError as error:
            raise CheckpointError(f"{self.folder / file} is not valid JSON: {error}") from error
        if not isinstance(content, kind):
            raise CheckpointError(f"{file} of {self.name} does not hold a {kind.__name__}.")
        return content

    def text(self, file: str) -> str | None:
        path = self.folder / file
        try:
            return path.read_text(encoding="utf-8-sig") if path.is_file() else None
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"{file} of {self.name} cannot be read: {error}") from error

    @property
    def processor_source(self) -> "Checkpoint | None":
        """A trainer may save no processor. Its settings then come with the tokenizer, if they are there."""
        if self.has(_IMAGE_PROCESSOR) or self.json(_PROCESSOR).get("image_processor"):
            return self
        return None if self.vocabulary is self else self.vocabulary.processor_source

    def processor_settings(self, part: str = "image_processor", *, required: bool = False) -> Json:
        """Older checkpoints have a file for each part, and newer ones nest them in processor_config.json."""
        if (source := self.processor_source) is None and required:
            raise CheckpointError(
                f"{self.name} has no {_IMAGE_PROCESSOR}, and no such settings in {_PROCESSOR}. Copy the "
                "processor's files from its base model, or name that model in tokenizer= (--tokenizer)."
            )
        file = "video_preprocessor_config.json" if part == "video_processor" else _IMAGE_PROCESSOR
        return (source or self).json(_PROCESSOR).get(part) or (source or self).json(file)

    def weight_files(self) -> Sequence[Path]:
        """Fetches them. The reader of each format supplies this, and `tensors`."""
        raise NotImplementedError

    def tensors(self) -> Mapping[str, "StoredTensor"]:
        """By the names that they have in a safetensors checkpoint."""
        raise NotImplementedError

    def watch_weights(self) -> Callable[[], None]:
        """Gives a check for those who read the weights again later, and must find the same ones."""
        # Without the last field, which a new link or mode changes too.
        stamps = {path: stamp_of(path)[:-1] for path in self.weight_files()}

        def check_unchanged() -> None:
            if any(not path.exists() or stamp_of(path)[:-1] != stamp for path, stamp in stamps.items()):
                raise CheckpointError(f"The weights of {self.name} have changed on disk. Restart the engine.")

        return check_unchanged

    def file(self, name: str) -> Path:
        """One that must exist. A hub model's is fetched now."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{self.name} names a file outside its folder: {name}")
        if self._hub:
            self._hub.provide(name)
        elif not (self.folder / name).is_file():
            hint = " Only safetensors and GGUF weights are read." if name.endswith(".safetensors") else ""
            raise CheckpointError(f"{self.name} has no {name}.{hint}")
        return self.folder / name


def stamp_of(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _on_hub(name: str, revision: str | None) -> "HubModel":
    from foveal.loader.hub import HubModel  # a folder needs no HTTP client, which is slow to import

    return HubModel(name, revision)


def _overridden(config: Json, overrides: Json) -> Json:
    """A decoder's field takes effect wherever this config's layout keeps it."""
    text = config.get("text_config") or config
    for key in overrides.keys() - {*config, *text, *_TEXT_FIELDS}:
        notice_once(f"hf_overrides: config.json has no {key!r}, so it may have no effect.")
    own: Json = {key: value for key, value in overrides.items() if key in (*text, *_TEXT_FIELDS)}
    if "rope_theta" in own and text.get("rope_parameters"):
        own = _merged({"rope_parameters": {"rope_theta": own["rope_theta"]}}, own)
    if text is not config:
        own = {"text_config": {key: own[key] for key in own if key not in ("architectures", "model_type")}}
    return _merged(_merged(config, own), overrides)


def _merged(base: Json, overrides: Json) -> Json:
    merged = dict(base)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if nested else value
    return merged
