"""A model's files as published, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import huggingface_hub
from tqdm.auto import tqdm

from foveal.errors import CheckpointError

Json: TypeAlias = Mapping[str, Any]

_SETTINGS = ["*.json", "*.jinja"]
_WEIGHTS, _WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, overrides: Json | None = None) -> None:
        """Fetches the settings only, so that an unusable model is refused before its weights download."""
        self.name = name
        self._revision = revision
        self._overrides = overrides or {}
        local = Path(name).expanduser()
        self._is_local = local.is_dir()
        if self._is_local and revision is not None:
            raise CheckpointError(f"revision={revision!r} applies to a hub model, but {name} is a folder.")
        self.folder = local if self._is_local else self._download_settings()

    @cached_property
    def config(self) -> Json:
        if not (self.folder / "config.json").is_file():
            raise CheckpointError(f"{self.name} has no config.json.")
        return _merged(self.json("config.json"), self._overrides)

    def json(self, file: str) -> Json:
        """Empty if there is no such file."""
        text = self.text(file)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise CheckpointError(f"{file} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{file} of {self.name} does not hold a JSON object.")
        return content

    def text(self, file: str) -> str | None:
        path = self.folder / file
        try:
            return path.read_text(encoding="utf-8-sig") if path.is_file() else None
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"{file} of {self.name} cannot be read: {error}") from error

    def processor_settings(self, part: str = "image_processor") -> Json:
        """Older checkpoints have a file for each part, and newer ones nest them in processor_config.json."""
        file = "video_preprocessor_config.json" if part == "video_processor" else "preprocessor_config.json"
        return self.json("processor_config.json").get(part) or self.json(file)

    def weight_files(self) -> list[Path]:
        names = sorted(set(self.json(_WEIGHT_INDEX).get("weight_map", {}).values())) or [_WEIGHTS]
        for name in names:
            if Path(name).name != name:
                raise CheckpointError(f"{_WEIGHT_INDEX} of {self.name} points outside its folder: {name}")
            if (self.folder / name).is_file():
                continue
            if self._is_local:
                raise CheckpointError(f"{self.name} has no {name}. Only safetensors weights are read.")
            with _hub_errors(f"The hub did not give {name} of {self.name}"):
                # The folder is named for its commit, so that the weights go with the settings.
                huggingface_hub.hf_hub_download(self.name, name, revision=self.folder.name)
        return [self.folder / name for name in names]

    def _download_settings(self) -> Path:
        with _hub_errors(f"{self.name!r} is no folder, and the hub did not give it"):
            folder = huggingface_hub.snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=_SETTINGS,
                ignore_patterns="*/*",
                tqdm_class=_NoBar,
            )
        return Path(folder)


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


@contextmanager
def _hub_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises several libraries' errors
        raise CheckpointError(f"{what}: {' '.join(str(error).split())[:300]}") from error


def _merged(base: Json, overrides: Json) -> Json:
    merged = dict(base)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if nested else value
    return merged
