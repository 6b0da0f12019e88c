"""LoRA adapters: how a caller names one, and how the engine holds one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from foveal.options import checks
from foveal.options.base import Options, Positive, Text

ADAPTER_SETTINGS, ADAPTER_TENSORS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class LoRARequest(Options):
    """The files at `lora_path`, a folder or a hub name, are the adapter."""

    lora_name: Annotated[Text, "The name is only a label."]
    lora_int_id: Annotated[Positive, "The id is only a label."]
    lora_path: str | os.PathLike[str]

    def _check(self) -> None:
        super()._check()
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            checks.refuse("lora_path", "a folder or a hub name", self.lora_path)


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes  # of all that it changes
    tower_digest: bytes  # of its changes to the tower and the connector; empty if there are none
    updates: Mapping[int, Any] = field(repr=False)  # a `LowRank` for each site
    # Tensors that take the place of the checkpoint's.
    tower_tensors: Mapping[str, Any] = field(default_factory=dict, repr=False)  # by name
    embeddings: Mapping[str, Any] = field(default_factory=dict, repr=False)  # "inputs" and "outputs"
