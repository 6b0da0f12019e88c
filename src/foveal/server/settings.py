"""The server's own options, beside the engine's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from foveal.engine.budget import DEFAULT_MEMORY_BYTES


@dataclass(frozen=True)
class ServerSettings:
    model_names: tuple[str, ...]  # replies carry the first
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_num_queued_reqs: int = 512
    max_body_bytes: int = 128 * 2**20
    request_memory_bytes: int = DEFAULT_MEMORY_BYTES
    trust_request_chat_template: bool = False
    lora_modules: Mapping[str, str] = field(default_factory=dict)  # a path for each name
    allow_runtime_lora_updating: bool = False
