"""The base model's tensors as its files hold them, which some adapters are measured against."""

from safetensors import safe_open
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.lora.sites import Sites


class BaseTensors:
    def __init__(self, checkpoint: Checkpoint, sites: Sites) -> None:
        self._sites, self._check_unchanged = sites, checkpoint.watch_weights()
        self._paths = {path.name: path for path in checkpoint.weight_files()}  # a rank's may lie elsewhere

    def get(self, name: str) -> Tensor:
        self._check_unchanged()
        source = self._sites.tensors[name]
        with safe_open(self._paths[source.path.name], "pt") as file:
            tensor: Tensor = file.get_tensor(source.name)
        return tensor
