"""Weights in 8 bits, with a scale for each group of a row's inputs. Activations keep their 16."""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

_GROUP = 64
_PACKED_AT_ONCE = 1 << 24  # weights converted to float32 at a time


@dataclass(frozen=True)
class Int8Matrix:
    values: Tensor  # [outputs, groups, _GROUP], int8
    scales: Tensor  # [groups, outputs], float32
    inputs: int

    @classmethod
    def of(cls, parts: tuple[Tensor, ...], device: torch.device) -> Self:
        """From [outputs, inputs], one part below another. A group that is not finite gives NaN."""
        inputs, values, scales = parts[0].shape[1], [], []
        height = max(1, _PACKED_AT_ONCE // inputs)
        for block in (block for part in parts for block in torch.split(part, height)):
            groups = functional.pad(block.to(device).float(), (0, -inputs % _GROUP))
            groups = groups.reshape(len(block), -1, _GROUP)
            scale = groups.abs().amax(dim=2, keepdim=True) / 127
            values.append((groups / scale).nan_to_num(0).round().clamp(-127, 127).to(torch.int8))
            scales.append(scale[:, :, 0])
        return cls(torch.cat(values), torch.cat(scales).T.contiguous(), inputs)

    @staticmethod
    def bytes(outputs: int, inputs: int) -> int:
        return outputs * -(-inputs // _GROUP) * (_GROUP + 4)

    def rows(self, ids: Tensor) -> Tensor:
        """[ids, inputs], float32."""
        scales = self.scales.index_select(1, ids).T[:, :, None]
        return (self.values.index_select(0, ids) * scales).flatten(1)[:, : self.inputs]

    def apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rows, outputs = len(x), len(self.values)
        y = x.new_empty(rows, outputs)
        # Few rows wait for memory, which narrow blocks read with more of the device.
        block_rows, block_outputs = (16, 32) if rows <= 32 else (64, 64) if rows <= 256 else (128, 64)
        _matmul[triton.cdiv(rows, block_rows), triton.cdiv(outputs, block_outputs)](
            x,
            self.values,
            self.scales,
            bias,
            y,
            rows,
            x.stride(0),
            INPUTS=self.inputs,
            OUTPUTS=outputs,
            GROUP=_GROUP,
            BLOCK_ROWS=block_rows,
            BLOCK_OUTPUTS=block_outputs,
        )
        return y


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    rows: int,
    stride: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    sums = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for group in range(groups):
        inner = group * GROUP + tl.arange(0, GROUP)
        x = tl.load(inputs + row * stride + inner[None, :], (row < rows) & (inner[None, :] < INPUTS), 0.0)
        weights = tl.load(values + column * (groups * GROUP) + inner[:, None], column < OUTPUTS, 0)
        # Even bfloat16 holds an 8-bit integer exactly, so the scale waits until after the product.
        scale = tl.load(scales + group * OUTPUTS + column, column < OUTPUTS, 0.0)
        sums += tl.dot(x, weights.to(x.dtype)) * scale
    if bias is not None:
        sums += tl.load(bias + column, column < OUTPUTS, 0.0).to(tl.float32)
    tl.store(output + row * OUTPUTS + column, sums, (row < rows) & (column < OUTPUTS))
