"""What a model family is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from foveal.core.units import Unit
from foveal.layers.decoder import Decoder
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.parsers.hermes import Hermes
from foveal.parsers.thoughts import ThoughtSyntax
from foveal.parsers.tool_calls import ToolSyntax
from foveal.prompt.processor import Processor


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
    thoughts: ThoughtSyntax | None = None
    """How it marks what it thinks before it answers."""
    tool_calls: type[ToolSyntax] = Hermes
    """How it writes a call of a tool."""
