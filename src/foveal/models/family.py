"""What a model family is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from foveal.core.units import Unit
from foveal.layers.decoder import Decoder
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.gguf.layout import GgufLayout
from foveal.lora.sites import Renames
from foveal.parsers.hermes import Hermes
from foveal.parsers.markup import Markdown
from foveal.parsers.thoughts import ThoughtSyntax
from foveal.parsers.tool_calls import ToolSyntax
from foveal.prompt.processor import Processor
from foveal.prompt.retrieval import Retrieval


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
    renames: Renames = field(default_factory=dict)
    """From other prefixes that checkpoints use for their tensors to those that `model` reads."""
    bare: bool = False
    """Set by the registry for a checkpoint that was saved from beneath its language head."""
    has_cuda_kernels: bool = True
    """If not, its layers run as plain PyTorch on a GPU."""
    thoughts: ThoughtSyntax | None = None
    """How it marks what it thinks before it answers."""
    tool_calls: type[ToolSyntax] = Hermes
    """How it writes a call of a tool."""
    gguf: GgufLayout | None = None
    """How it lies in GGUF files, if it is read from them."""
    document_format: Markdown | None = None
    """How it is asked for a page, and what it then writes, if it was trained to read pages."""
    retrieval: type[Retrieval] = Retrieval
    """How its embedders and rerankers want their prompts laid out."""
    runs_on_shapes: bool = True
    """Whether it loads and runs with tensors that have no values, which is how `foveal bench` counts work."""
