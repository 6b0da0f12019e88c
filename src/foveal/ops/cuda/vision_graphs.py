"""Any family's tower and connector, captured for each bucket of patches."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from foveal.ops.backend import Backend
from foveal.ops.cuda.graphs import Graphs
from foveal.ops.cuda.segments import Segments

MOST_PATCHES = 16384  # beyond these the kernels dwarf the cost of launching them
_FEWEST_PATCHES = 256
_BUCKETS_AN_OCTAVE = 4  # so padding is under a fifth of the work


class VisionGraphs:
    """Each input has one buffer, of which a graph reads the start.

    Rows of padding hold whatever was last there. They are in no segment and fill whole groups, so they
    meet no other row.
    """

    def __init__(self, ops: Backend, forward: Callable[..., Tensor], group: int) -> None:
        self._ops, self._forward, self._group = ops, forward, group
        self._capacity = MOST_PATCHES // group * group
        self._graphs = Graphs(ops.device)
        self._buffers: dict[int | str, Tensor] = {}  # by the input's place, and "output"

    def __call__(self, rows: int, *inputs: Tensor | Sequence[int] | None) -> Tensor:
        ops = self._ops
        if (
            not ops.captures
            or ops.is_adapting
            or any(len(x) > self._capacity for x in inputs if x is not None)
        ):
            return self._forward(*map(self._on_device, inputs))
        padded, key = zip(*(self._padded(place, x) for place, x in enumerate(inputs)), strict=True)
        forward, buffers, most_rows = self._forward, self._buffers, self._capacity // self._group

        def work() -> None:
            y = forward(*padded)
            if "output" not in buffers:  # the first run is never a recorded one
                buffers["output"] = y.new_empty(most_rows, y.shape[1])
            buffers["output"][: len(y)].copy_(y)

        self._graphs.run(key, work)
        return buffers["output"][:rows].clone()

    def _on_device(self, x: Tensor | Sequence[int] | None) -> Tensor | Segments | None:
        if isinstance(x, Sequence):
            return Segments.of(x, self._ops.device)
        return None if x is None else x.to(self._ops.device)

    def _padded(
        self, place: int, x: Tensor | Sequence[int] | None
    ) -> tuple[Tensor | Segments | None, Hashable]:
        """The input in its buffer, and what a graph must know of it."""
        if x is None:
            return None, None
        if isinstance(x, Tensor):
            rows = self._bucket(len(x))
            return self._buffered(place, x, self._capacity)[:rows], rows
        count, longest = _power_of_two(len(x)), _power_of_two(max(x))
        offsets = torch.tensor([*accumulate([*x, *[0] * (count - len(x))], initial=0)], dtype=torch.int32)
        buffer = self._buffered(place, offsets, _power_of_two(self._capacity) + 1)
        return Segments(buffer[: count + 1], longest), (count, longest)

    def _buffered(self, place: int, x: Tensor, capacity: int) -> Tensor:
        if place not in self._buffers:  # zeros, which are valid as indices too
            self._buffers[place] = torch.zeros(capacity, *x.shape[1:], dtype=x.dtype, device=self._ops.device)
        self._buffers[place][: len(x)].copy_(x)
        return self._buffers[place]

    def _bucket(self, rows: int) -> int:
        groups = -(-max(rows, _FEWEST_PATCHES) // self._group)
        step = max(1, _power_of_two(groups) // (2 * _BUCKETS_AN_OCTAVE))
        return min(-(-groups // step) * step * self._group, self._capacity)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
