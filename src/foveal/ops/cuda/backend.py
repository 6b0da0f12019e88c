"""The ops on an NVIDIA GPU, or on a CPU under Triton's interpreter."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from foveal.ops.backend import (
    CAUSAL,
    Activation,
    AttentionKind,
    Batch,
    Forward,
    Heads,
    Lengths,
    Linear,
    Norm,
    Packed,
    RotaryTable,
    VisionForward,
)
from foveal.ops.cuda import rowwise
from foveal.ops.cuda.attention import attend, attend_within
from foveal.ops.cuda.decoder_graphs import DecoderGraphs
from foveal.ops.cuda.int8 import Int8Matrix
from foveal.ops.cuda.layout import Layout, Segments, lay_out
from foveal.ops.cuda.transfers import upload
from foveal.ops.cuda.vision_graphs import VisionGraphs
from foveal.ops.torch_backend import TorchBackend


class CudaBackend(TorchBackend):
    """Packing, the cache's form and 16-bit matmuls are the torch back end's."""

    name = "triton"
    is_asynchronous = True

    def __init__(
        self, device: torch.device | str, dtype: torch.dtype, quantization: str | None = None
    ) -> None:
        super().__init__(device, dtype)
        if self.device.type == "cuda" and self.device.index is None:  # each thread has its own default
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._quantizes = quantization is not None
        self._tables: dict[RotaryTable, tuple[Tensor, Tensor]] = {}

    def pack_quantized(self, *parts: Tensor) -> Packed:
        return Int8Matrix.of(parts, self.device) if self._quantizes else self.pack(*parts)

    def quantized_bytes(self, outputs: int, inputs: int) -> int:
        return (Int8Matrix.bytes if self._quantizes else super().quantized_bytes)(outputs, inputs)

    def embed(self, table: Packed, ids: Tensor) -> Tensor:
        if isinstance(table, Int8Matrix):
            return table.rows(ids.to(self.device)).to(self.dtype).contiguous()
        return super().embed(table, ids)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        with self._selected():
            return rowwise.norm(_with_adjacent_columns(x), norm)

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        up: Linear | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = x if norm is None else self.norm(x, norm)
        with self._selected():
            y = self._product(x, layer)
            if activation is None and up is None and residual is None:
                return y
            gated = None if up is None else self._product(x, up)
            return rowwise.finish(y, activation, gated, None if residual is None else residual.contiguous())

    def _matmul(self, x: Tensor, layer: Linear) -> Tensor:
        if isinstance(layer.weight, Int8Matrix):
            return layer.weight.apply(_with_adjacent_columns(x), layer.bias)
        return super()._matmul(x, layer)

    def _may_pause(self) -> None:
        """Launching takes no time worth sharing, and a recording must not stop half way."""

    def rotation(self, positions: Tensor, table: RotaryTable) -> Tensor:
        if table not in self._tables:
            self._tables[table] = table.axes.to(self.device), table.frequencies.to(self.device)
        axes, frequencies = self._tables[table]
        angles = positions.to(self.device).T.index_select(1, axes).float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        heads: int,
        query_lengths: Lengths,
        key_lengths: Lengths,
        rotation: Tensor | None = None,
    ) -> Tensor:
        query, key, value = map(_with_adjacent_columns, (query, key, value))
        queries, keys = (
            lengths if isinstance(lengths, Segments) else Segments.of(lengths, self.device)
            for lengths in (query_lengths, key_lengths)
        )
        with self._selected():
            if rotation is not None:
                query, key = (rowwise.rotate(x, heads, rotation.contiguous()) for x in (query, key))
            return attend_within(query, key, value, heads, queries, keys)

    def paged_attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        heads: Heads,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        kind: AttentionKind = CAUSAL,
    ) -> Tensor:
        if kind is not CAUSAL:
            raise NotImplementedError(
                "The CUDA kernels lack this kind of attention. Set has_cuda_kernels=False."
            )
        layout = batch.layout or Layout.of(
            upload(lay_out(batch.starts, batch.counts, batch.pages, heads), self.device)
        )
        (rotation,) = batch.rotations.values()
        qkv, rotation = _with_adjacent_columns(qkv), rotation.contiguous()
        with self._selected():
            queries = rowwise.rotate_and_cache(
                qkv, rotation, heads, query_norm, key_norm, cache, layout.slots
            )
            return attend(queries, cache, heads, layout)

    def capture(
        self, forward: Forward, width: int, tables: Sequence[RotaryTable], input_widths: Sequence[int] = ()
    ) -> Forward:
        if input_widths:
            return forward
        graphs = DecoderGraphs(self, forward, width, tables)
        if self.device.type == "cuda":
            graphs.capture_all()
        return graphs

    def capture_vision(self, forward: Callable[..., Tensor], group: int) -> VisionForward:
        return VisionGraphs(self, forward, group)

    def _selected(self) -> AbstractContextManager[object]:
        """Triton launches on the thread's current device, wherever the tensors are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def _with_adjacent_columns(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()
