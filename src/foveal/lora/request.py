"""LoRA adapters: how a caller names one, and how the engine holds one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from foveal import checks

ADAPTER_SETTINGS, ADAPTER_TENSORS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class LoRARequest:
    """The files at `lora_path`, a folder or a hub name, are the adapter. Its name and id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        checks.text("lora_name", self.lora_name)
        checks.integer("lora_int_id", self.lora_int_id, 1)
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            checks.refuse("lora_path", "a folder or a hub name", self.lora_path)


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes  # of all its updates
    tower_digest: bytes  # of those to the tower and the connector; empty if there are none
    updates: Mapping[int, Any] = field(repr=False)  # a `LowRank` for each site
