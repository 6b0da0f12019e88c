"""The one question that a job asks about each of its media files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foveal.errors import RequestError
from foveal.media.formats import sniff_modality
from foveal.media.pages import Page
from foveal.options import checks
from foveal.options.sampling import SamplingParams
from foveal.server.protocol.wire import Json


def part_of(item: Path | Page) -> Json:
    """A page goes as a file, so that `media_io_kwargs.pdf.content` applies to it."""
    if isinstance(item, Page):
        return {"type": "file", "file": {"file_data": item}}
    modality = sniff_modality(item)
    return {"type": modality, modality: item}


@dataclass(frozen=True)
class Question:
    prompt: str
    system: str | None = None
    json_schema: Json | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `SamplingParams` that the user gave."""

    def __post_init__(self) -> None:
        if not checks.text("prompt", self.prompt).strip():  # most likely an unset variable in a script
            raise RequestError("prompt is empty.", "prompt")
        checks.text("system", self.system or "")
        checks.mapping("json_schema", self.json_schema)
        if self.json_schema is not None and self.sampling.get("structured_outputs"):
            raise RequestError("json_schema cannot go with structured_outputs.", "json_schema")
        self.params({"max_tokens": None})

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        return SamplingParams(**self._fields(defaults))

    def body(self, item: Path | Page, defaults: Mapping[str, Any]) -> Json:
        """For the chat route."""
        content = [part_of(item), {"type": "text", "text": self.prompt}]
        opening = [{"role": "system", "content": self.system}] if self.system else []
        fields = self._fields(defaults)
        likeliest = fields.pop("logprobs", None)
        if (prediction := fields.pop("prediction", None)) is not None:
            fields["prediction"] = {"type": "content", "content": prediction}
        messages = [*opening, {"role": "user", "content": content}]
        return {**fields, "messages": messages, "logprobs": likeliest is not None, "top_logprobs": likeliest}

    def settings(self) -> dict[str, Any]:
        # As text, since the order of a schema's properties is the order of the answer's.
        schema = None if self.json_schema is None else json.dumps(self.json_schema)
        asked = {"prompt": self.prompt, "system": self.system, "json_schema": schema}
        return {**asked, "temperature": 0.0, **self.sampling}

    def _fields(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        schema = {} if self.json_schema is None else {"structured_outputs": {"json": self.json_schema}}
        return {**defaults, **self.sampling, **schema}
