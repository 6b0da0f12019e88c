"""The base model's tensors as its files hold them, which some adapters are measured against."""

from torch import Tensor

from foveal.loader.checkpoint import Checkpoint
from foveal.loader.tensors import OpenFiles
from foveal.lora.sites import Sites
from foveal.ops.coded import as_floats


class BaseTensors:
    def __init__(self, checkpoint: Checkpoint, sites: Sites) -> None:
        self._sites, self._check_unchanged = sites, checkpoint.watch_weights()
        self._paths = {path.name: path for path in checkpoint.weight_files()}  # a rank's may lie elsewhere

    def get(self, name: str) -> Tensor:
        self._check_unchanged()
        files = OpenFiles(lambda path: self._paths[path.name])
        return as_floats(self._sites.tensors[name].read(files))
