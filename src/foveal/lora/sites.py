"""Where adapters attach: a checkpoint's linear layers, as the model fuses them and ranks cut them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch

from foveal.loader.tensors import StoredTensor
from foveal.ops.backend import LowRank

Renames: TypeAlias = Mapping[str, str] | Callable[[str], str]
"""From a checkpoint's prefixes to the model's, or a function from its names to the model's."""


@dataclass(frozen=True)
class Site:
    """Where a checkpoint's linear layer lies in the model's, which may be several of them fused."""

    index: int
    first: int  # of the fused layer's outputs
    outputs: int
    fused_outputs: int
    inputs: int


class Cut(NamedTuple):
    """What a rank holds of a layer."""

    outputs: Sequence[slice | torch.Tensor]  # one for each of the layers that are fused
    inputs: slice = slice(None)


@dataclass
class Sites:
    """The layers that adapters can update, and the tensors that they can replace."""

    renames: Renames
    by_name: dict[str, Site] = field(default_factory=dict)
    of_decoder: set[int] = field(default_factory=set)
    cuts: dict[int, Cut | None] = field(default_factory=dict)  # None where this rank holds nothing
    tensors: dict[str, StoredTensor] = field(
        default_factory=dict
    )  # the model's; a tied one has both its names
    fixed_tensors: set[str] = field(default_factory=set)  # such as the decoder's, which a batch shares
    embeddings: dict[str, str] = field(default_factory=dict)  # from their names to "inputs" and "outputs"

    def add(self, outputs: Mapping[str, int], inputs: int) -> int:
        """Registers the named layers, which are one in the model, and gives its index."""
        index, first = len(self.by_name), 0
        for name, size in outputs.items():
            self.by_name[name] = Site(index, first, size, sum(outputs.values()), inputs)
            first += size
        return index

    def find(self, saved: str) -> str | None:
        """The model's name for a layer or a tensor that an adapter names."""
        # An adapter that was trained beneath the language head lacks the prefix.
        names = (self.canonical(f"{prefix}{saved}.")[:-1] for prefix in ("", "model."))
        return next((name for name in names if name in self.by_name or name in self.tensors), None)

    def canonical(self, name: str) -> str:
        """With the prefix that the model asks for."""
        if callable(self.renames):
            return self.renames(name)
        found = (new + name.removeprefix(old) for old, new in self.renames.items() if name.startswith(old))
        return next(found, name)

    def share_of(self, updates: Mapping[int, LowRank]) -> dict[int, LowRank]:
        """Cuts an adapter's updates as this rank's layers were cut."""
        sizes = defaultdict(list)
        for site in self.by_name.values():
            sizes[site.index].append(site.outputs)
        share = {}
        for index, (shrink, expand, scale) in updates.items():
            if index not in self.cuts:
                share[index] = updates[index]
            elif cut := self.cuts[index]:
                blocks = zip(torch.split(torch.arange(len(expand)), sizes[index]), cut.outputs, strict=True)
                rows = torch.cat([block[own] for block, own in blocks])
                share[index] = LowRank(
                    shrink[:, cut.inputs].contiguous(), expand[rows], None if scale is None else scale[rows]
                )
        return share
