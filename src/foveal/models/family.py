"""What a model family is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.layers.decoder import Decoder
from foveal.layers.weights import Weights
from foveal.prompt.processor import Processor
from foveal.units import Unit


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    encode: Callable[[Sequence[Unit]], Tensor] | None = None
    """Gives the units' rows one after another, [rows, planes * width]. No unit may affect another's."""
    planes: int = 1
    """The first replaces the token's embedding, and plane i + 1 is added to the output of layer i."""


@dataclass(frozen=True)
class Family:
    processor: Callable[[Checkpoint], Processor]
    model: Callable[[Checkpoint, Weights], Model]
    """Must read every tensor of the checkpoint."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """From other prefixes that checkpoints use for their tensors to those that `model` reads."""
    bare: bool = False
    """Set by the registry for a checkpoint that was saved from beneath its language head."""
    has_cuda_kernels: bool = True
    """If not, its layers run as plain PyTorch on a GPU."""
    unloaded: tuple[str, ...] = ()
    """The prefixes of tensors that take no memory: they are left out, or stay in their file."""
