"""How AWQ, GPTQ, FP8 and compressed-tensors store a matrix in several tensors, and how to read it back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.ops.coded import Coded, Codes, Form, Matrix

Layout = Literal["awq", "gptq", "gptq_v2", "packed", "int8", "fp8"]

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # that hold a word's eight outputs


@dataclass(frozen=True)
class Encoding:
    """A weight is (code - zero) * scale, with a zero and a scale for each block."""

    layout: Layout
    bits: int
    shape: tuple[int, int]  # outputs and inputs
    block: tuple[int, int]
    has_zeros: bool = False  # other than the middle of the codes' range
    is_scattered: bool = False  # the tensor "groups" gives each input's block

    @property
    def blocks(self) -> tuple[int, int]:
        return -(-self.shape[0] // self.block[0]), -(-self.shape[1] // self.block[1])

    @property
    def form(self) -> Form:
        return Form(self.bits, self.has_zeros)

    @property
    def reason_to_widen(self) -> str | None:
        """Why the kernels cannot keep its codes, if so."""
        if self.layout == "fp8":
            return "FP8 weights"
        if self.is_scattered:
            return "Weights with reordered groups"
        if self.block[1] < self.shape[1] and self.block[1] % self.form.run:
            return f"Weights in groups of {self.block[1]}"
        return None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors, by their role."""
        (outputs, inputs), (rows, columns) = self.shape, self.blocks

        def words(count: int) -> int:
            return -(-count * self.bits // 32)

        if self.layout in ("int8", "fp8"):
            return {"codes": self.shape, "scales": self.blocks, "zeros": self.blocks, "groups": (inputs,)}
        if self.layout == "packed":
            zeros = (words(rows), columns) if rows > 1 else self.blocks
            return {
                "codes": (outputs, words(inputs)),
                "scales": self.blocks,
                "zeros": zeros,
                "groups": (inputs,),
            }
        codes = (inputs, words(outputs)) if self.layout == "awq" else (words(inputs), outputs)
        return {
            "codes": codes,
            "scales": (columns, rows),
            "zeros": (columns, words(rows)),
            "groups": (inputs,),
        }

    def unpack(self, tensors: Mapping[str, Tensor]) -> Matrix:
        """From its tensors, by their role."""
        (outputs, inputs), (codes, scales, zeros) = self.shape, self._unpacked(tensors)
        if not self.has_zeros and zeros.any():
            raise CheckpointError(
                "quantization_config says that the weights are symmetric, but they are not."
            )
        rows, columns = torch.arange(outputs) // self.block[0], torch.arange(inputs) // self.block[1]
        groups = tensors.get("groups", columns).long()
        if self.is_scattered and 0 <= groups.min() <= groups.max() < self.blocks[1]:
            columns = groups
        if not torch.equal(groups, columns):
            raise CheckpointError("A layer's g_idx does not agree with quantization_config's groups.")
        if self.reason_to_widen:
            return codes.float().sub_(zeros[rows][:, columns]).mul_(scales[rows][:, columns])
        scales, zeros = (each[rows][:, columns[:: self.form.run]] for each in (scales, zeros))
        return Coded.of(self.form, Codes(codes, scales, -zeros * scales if self.has_zeros else None))

    def _unpacked(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Signed codes [outputs, inputs], and the blocks' scales and zeros in float32."""
        codes, scales, zeros = tensors["codes"], tensors["scales"], tensors.get("zeros")
        if self.layout == "packed":
            codes = self._fields(codes)
            zeros = self._fields(zeros.T).T if zeros is not None and self.blocks[0] > 1 else zeros
        elif self.layout not in ("int8", "fp8"):
            codes = self._fields(codes).T if self.layout == "awq" else self._fields(codes.T)
            # The first version of GPTQ stores each zero less one.
            scales, zeros = scales.T, self._fields(tensors["zeros"], int(self.layout == "gptq")).T
        zeros = (
            torch.zeros(self.blocks) if zeros is None else zeros.reshape(-1, self.blocks[1])[: self.blocks[0]]
        )
        return codes[: self.shape[0], : self.shape[1]], scales.reshape(self.blocks).float(), zeros.float()

    def _fields(self, words: Tensor, more: int = 0) -> Tensor:
        """Unpacks each row of int32, the lowest bits first, and takes off half of the range."""
        fields = words.contiguous().view(torch.uint8)
        if self.bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], dim=-1).view(len(words), -1, 8)
            fields = (fields[..., _AWQ_NIBBLES] if self.layout == "awq" else fields).flatten(1)
        half = 1 << (self.bits - 1)
        return (((fields + more) & (2 * half - 1)) - half).view(torch.int8)
