"""The one question that a job asks about each of its media files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal import checks
from foveal.errors import RequestError
from foveal.media.formats import sniff_modality
from foveal.media.pdf import PdfPage
from foveal.sampling_params import SamplingParams
from foveal.server.protocol.wire import Json
from foveal.structured_outputs.params import StructuredOutputsParams


@dataclass(frozen=True)
class Question:
    prompt: str
    system: str | None = None
    json_schema: Json | None = None
    max_tokens: int = 512
    temperature: float = 0.0

    def __post_init__(self) -> None:
        if not checks.text("prompt", self.prompt).strip():  # most likely an unset variable in a script
            raise RequestError("prompt is empty.", "prompt")
        checks.text("system", self.system or "")
        checks.mapping("json_schema", self.json_schema)
        self.params()

    def params(self) -> SamplingParams:
        schema = None if self.json_schema is None else StructuredOutputsParams(json=self.json_schema)
        return SamplingParams(
            max_tokens=self.max_tokens, temperature=self.temperature, structured_outputs=schema
        )

    def body(self, item: Path | PdfPage) -> Json:
        """For the chat route."""
        modality = "image" if isinstance(item, PdfPage) else sniff_modality(item)
        content = [{"type": modality, modality: item}, {"type": "text", "text": self.prompt}]
        opening = [{"role": "system", "content": self.system}] if self.system else []
        schema = {"type": "json_schema", "json_schema": {"schema": self.json_schema}}
        return {
            "messages": [*opening, {"role": "user", "content": content}],
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "response_format": None if self.json_schema is None else schema,
        }

    def settings(self) -> dict[str, Any]:
        # As text, since the order of a schema's properties is the order of the answer's.
        schema = None if self.json_schema is None else json.dumps(self.json_schema)
        return {**vars(self), "json_schema": schema}
