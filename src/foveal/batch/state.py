"""What a job was started with. Every later release must still read version 1.

Version 2 has the same fields. It marks the jobs that read every page of a TIFF
and give a document model its own defaults.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Self

from foveal.batch.fingerprints import model_fingerprint
from foveal.engine.startup import given_template
from foveal.errors import ConfigError
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.entry import find_files
from foveal.loader.gguf.files import GgufFiles
from foveal.options.engine import AnswerOptions, EngineConfig
from foveal.server.protocol.wire import Json

FORMAT, VERSION = "foveal-batch-state", 2


@dataclass(frozen=True)
class State:
    model: str
    model_fingerprint: str
    settings: Json
    rows: int
    input_digest: str
    version: int = VERSION

    @classmethod
    def of(
        cls,
        config: EngineConfig,
        own: Mapping[str, Any],
        rows: int = 0,
        input_digest: str = "",
        found: Checkpoint | GgufFiles | None = None,
    ) -> Self:
        """`own` has the job's settings beside the engine's, and `found` is the model's files."""
        options = {
            field.name: getattr(config, field.name)
            for field in fields(AnswerOptions)
            if getattr(config, field.name) != field.default
        }
        options["chat_template"] = given_template(config.chat_template)
        options["media_io_kwargs"] = _without_password(config.media_io_kwargs)
        settings = {**options, **own}
        stored = json.loads(json.dumps({k: v for k, v in settings.items() if v is not None}, default=_plain))
        fingerprint = model_fingerprint(found or find_files(config))
        return cls(config.model, fingerprint, stored, rows, input_digest)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            stored = None
        match stored:
            case {"format": str(name), "version": int(version)} if name == FORMAT and version > VERSION:
                raise ConfigError(
                    f"{path} is of version {version}, and this foveal reads up to version {VERSION}; "
                    "upgrade foveal to resume the job."
                )
            case {
                "format": str(name),
                "version": 1 | 2 as version,
                "model": str(model),
                "model_fingerprint": str(fingerprint),
                "settings": dict(settings),
                "rows": int(rows),
                "input_digest": str(digest),
            } if name == FORMAT:
                return cls(model, fingerprint, _migrated(settings), rows, digest, version)
        raise ConfigError(f"{path} is damaged, or is not the state of a foveal job.")

    @staticmethod
    def is_remnant(path: Path) -> bool:
        """Whether a file is some job's state, of any version, or what a crash left of one."""
        opening = b'{"format":"%s"' % FORMAT.encode()
        with path.open("rb") as file:
            head = b"".join(file.read(4096).rstrip(b"\0").split())
        return opening.startswith(head[: len(opening)])

    def encoded(self) -> bytes:
        return (
            json.dumps({"format": FORMAT, "version": self.version, **asdict(self)}, indent=2).encode() + b"\n"
        )

    def differences(self, now: "State") -> list[str]:
        found = []
        if now.model_fingerprint != self.model_fingerprint:
            found.append(
                f"the model was {self.model} ({self.model_fingerprint[:49]}) "
                f"and is now {now.model} ({now.model_fingerprint[:49]})"
            )
        for name in sorted(self.settings.keys() | now.settings.keys()):
            if (before := self.settings.get(name)) != (after := now.settings.get(name)):
                found.append(f"{name} was {_shown(before)} and is now {_shown(after)}")
        if now.rows != self.rows:
            found.append(f"the input had {self.rows:,} rows and now has {now.rows:,}")
        elif now.input_digest != self.input_digest:
            found.append("the input has as many rows as before, but their content or names have changed")
        return found


def _migrated(settings: Json) -> Json:
    """Some jobs hold `pooler_config` as it was typed: with nulls, or with `use_activation` as `normalize`."""
    if not isinstance(pooler := settings.get("pooler_config"), dict):
        return settings
    named = {"use_activation": pooler.pop("normalize", None), **pooler}
    return {**settings, "pooler_config": {name: value for name, value in named.items() if value is not None}}


def _without_password(kwargs: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if not kwargs or not isinstance(kwargs.get("pdf"), Mapping):
        return kwargs
    pdf = {name: value for name, value in kwargs["pdf"].items() if name != "password"}
    return {kind: value for kind, value in {**kwargs, "pdf": pdf}.items() if value} or None


def _shown(value: object) -> str:
    return "not set" if value is None else f"{value!r:.200}"


def _plain(value: Any) -> object:
    """For options that Python callers give as objects."""
    if is_dataclass(value) and not isinstance(value, type):
        return {name: field for name, field in vars(value).items() if field is not None}
    return dict(value) if hasattr(value, "keys") else getattr(value, "__qualname__", type(value).__qualname__)
