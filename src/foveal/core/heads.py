"""Users' own heads on a prompt's hidden states."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from foveal.core.outputs import MediaReport

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class HeadInput:
    """The tensors are the head's own, to change as it likes."""

    hidden_states: "Tensor"  # [tokens, width], float32, after the final norm
    token_ids: "Tensor"  # [tokens], int64
    media: Sequence[MediaReport]
    output_embeddings: Callable[[Sequence[int]], "Tensor"]  # from token ids to [ids, width]


HeadFunction: TypeAlias = Callable[[HeadInput], "Tensor"]


@dataclass(frozen=True)
class Head:
    """A head that belongs with a checkpoint. One that needs nothing of this can be a plain function."""

    build: Callable[[Mapping[str, Any]], HeadFunction]
    """Makes the module or function, given the checkpoint's config.json."""
    prefix: str | None = None
    """The module's whole state is loaded from the checkpoint's tensors under this name."""
    architectures: Mapping[str, str] = field(default_factory=dict)
    """From the architecture names of fine-tuned checkpoints to those that they were tuned from."""
