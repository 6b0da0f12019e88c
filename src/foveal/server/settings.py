"""The server's own options, beside the engine's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from foveal.config import REQUEST_MEMORY_BYTES
from foveal.options import Options, Positive


@dataclass(frozen=True)
class ServerSettings(Options):
    _is_config = True

    model_names: tuple[str, ...]  # replies carry the first
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_num_queued_reqs: Annotated[Positive, "Answer 429 beyond this many waiting or running requests."] = 512
    max_body_bytes: Annotated[Positive, "Refuse a request whose body is larger."] = 128 * 2**20
    request_memory_bytes: Annotated[
        Positive, "All requests together may hold this much: half as bodies and downloads, half as pixels."
    ] = REQUEST_MEMORY_BYTES
    shutdown_timeout: Annotated[
        float, Field(ge=0), "After SIGTERM or Ctrl-C, drop the requests that take longer than these seconds."
    ] = 60.0
    trust_request_chat_template: Annotated[bool, "Let requests bring a chat template."] = False
    lora_modules: Mapping[str, str] = field(default_factory=dict)  # a path for each name
    allow_runtime_lora_updating: Annotated[bool, "Let requests load and unload LoRA adapters."] = False
