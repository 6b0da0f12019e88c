"""The decoder, captured for each bucket of rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveal.ops.backend import Backend, Batch, Forward, RotaryTable
from foveal.ops.cuda import layout
from foveal.ops.cuda.graphs import Graphs
from foveal.ops.cuda.layout import NO_SLOT, Layout

_MOST_PAGES = 1 << 20  # in all the page tables of a step


class DecoderGraphs:
    """Rows of padding hold whatever was last there. They have no slot and no tile, so they meet no other."""

    def __init__(self, ops: Backend, forward: Forward, width: int, tables: Sequence[RotaryTable]) -> None:
        rows, device = layout.ROW_BUCKETS[-1], ops.device
        self._ops, self._forward, self._graphs = ops, forward, Graphs(device)
        self._inputs = torch.zeros(rows, width, dtype=ops.dtype, device=device)
        self._outputs = torch.empty_like(self._inputs)
        self._rotations = {table: torch.zeros(rows, table.dim, device=device) for table in tables}
        self._layout = Layout(
            slots=torch.full((rows,), NO_SLOT, dtype=torch.int32, device=device),
            tiles=torch.zeros(rows, 4, dtype=torch.int32, device=device),
            pages=torch.zeros(_MOST_PAGES, dtype=torch.int32, device=device),
        )

    def capture_all(self) -> None:
        """On padding alone, before any step. The largest comes first, so that the rest fit its memory."""
        for bucket in reversed(layout.ROW_BUCKETS):
            self._graphs.run(bucket, self._work(bucket))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        bucket = layout.row_bucket(len(x))
        if (
            not bucket
            or self._ops.is_adapting
            or batch.layout is None
            or len(batch.layout.pages) > _MOST_PAGES
        ):
            return self._forward(x, batch)
        buffers = (self._inputs, *self._rotations.values(), *self._layout)
        for buffer, values in zip(buffers, (x, *batch.rotations.values(), *batch.layout), strict=True):
            buffer[: len(values)].copy_(values)
        self._graphs.run(bucket, self._work(bucket))
        return self._outputs[: len(x)]

    def _work(self, rows: int) -> Callable[[], None]:
        forward, inputs, outputs = self._forward, self._inputs[:rows], self._outputs[:rows]
        slots, tiles, pages = self._layout
        rotations = {table: buffer[:rows] for table, buffer in self._rotations.items()}
        batch = Batch.of(rotations, layout=Layout(slots[:rows], tiles[:rows], pages))

        def work() -> None:
            outputs.copy_(forward(inputs, batch))

        return work
