"""Any family's tower and connector, captured for each bucket of patches."""

from collections.abc import Callable, Sequence

from torch import Tensor

from foveal.ops.backend import Backend
from foveal.ops.cuda.graphs import Graphs
from foveal.ops.cuda.layout import Segments

MOST_PATCHES = 16384  # beyond these the kernels dwarf the cost of launching them
_FEWEST_PATCHES = 256
_BUCKETS_AN_OCTAVE = 4  # so padding is under a fifth of the work, and a tower has about 25 graphs


class VisionGraphs:
    """Each input has one buffer, of which a graph reads the start. All are padded to the longest's bucket.

    Rows of padding hold whatever was last there. They are in no segment and fill whole groups, so they
    meet no other row.
    """

    def __init__(self, ops: Backend, forward: Callable[..., Tensor], group: int) -> None:
        self._ops, self._forward, self._group = ops, forward, group
        self._capacity = MOST_PATCHES // group * group
        self._graphs = Graphs(ops.device)
        self._buffers: dict[str, Tensor] = {}

    def __call__(self, rows: int, *inputs: Tensor | Sequence[int] | None) -> Tensor:
        ops, given = self._ops, [x for x in inputs if x is not None]
        longest = max(max(len(x), sum(x)) if isinstance(x, Sequence) else len(x) for x in given)
        if not ops.captures or ops.is_adapting or longest > self._capacity:
            return self._forward(*map(self._on_device, inputs))
        bucket = self._bucket(longest)
        padded = [self._padded(f"input {place}", x, bucket) for place, x in enumerate(inputs)]
        forward, buffers, most_rows = self._forward, self._buffers, self._capacity // self._group

        def work() -> None:
            y = forward(*padded)
            if "output" not in buffers:  # the first run is never a recorded one
                buffers["output"] = y.new_empty(most_rows, y.shape[1])
            buffers["output"][: len(y)].copy_(y)

        self._graphs.run((bucket, *(x is None for x in inputs)), work)
        return buffers["output"][:rows].clone()

    def _on_device(self, x: Tensor | Sequence[int] | None) -> Tensor | Segments | None:
        if isinstance(x, Sequence):
            return Segments.of(x, self._ops.device)
        return None if x is None else x.to(self._ops.device)

    def _padded(self, name: str, x: Tensor | Sequence[int] | None, rows: int) -> Tensor | Segments | None:
        if isinstance(x, Sequence):
            of_rows, offsets = Segments.of(x, "cpu", rows)
            return Segments(self._buffered(name, of_rows)[:rows], self._buffered(f"{name} offsets", offsets))
        return None if x is None else self._buffered(name, x)[:rows]

    def _buffered(self, name: str, x: Tensor) -> Tensor:
        if name not in self._buffers:  # zeros, which are valid as indices too; offsets need one more row
            self._buffers[name] = x.new_zeros(self._capacity + 1, *x.shape[1:], device=self._ops.device)
        self._buffers[name][: len(x)].copy_(x)
        return self._buffers[name]

    def _bucket(self, rows: int) -> int:
        groups = -(-max(rows, _FEWEST_PATCHES) // self._group)
        step = max(1, (1 << (groups - 1).bit_length()) // (2 * _BUCKETS_AN_OCTAVE))
        return min(-(-groups // step) * step * self._group, self._capacity)
