"""How each method of quantisation stores a matrix in several tensors, and how to read it back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from foveal.errors import CheckpointError
from foveal.ops.coded import Coded, Codes, Form, Matrix

Layout = Literal["awq", "gptq", "gptq_v2", "packed", "int8", "fp8", "fp4"]

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # that hold a word's eight outputs
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12)  # its magnitudes, which are then whole, and so can be codes


@dataclass(frozen=True)
class Encoding:
    """A weight is (code - zero) * scale, with a zero and a scale for each block."""

    layout: Layout
    bits: int
    shape: tuple[int, int]  # outputs and inputs
    block: tuple[int, int]
    has_zeros: bool = False  # other than the middle of the codes' range
    is_scattered: bool = False  # the tensor "groups" gives each input's block
    unit: float = 1  # of the scales

    @property
    def blocks(self) -> tuple[int, int]:
        return -(-self.shape[0] // self.block[0]), -(-self.shape[1] // self.block[1])

    @property
    def form(self) -> Form:
        bits = 6 if self.layout == "fp4" else self.bits
        return Form(max(4, bits + bits % 2), self.has_zeros)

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

        shapes = {
            "scales": self.blocks,
            "zeros": self.blocks,
            "groups": (inputs,),
            "factor": (),
            "divisor": (),
        }
        if self.layout in ("int8", "fp8", "fp4"):
            return {**shapes, "codes": (outputs, inputs * self.bits // 8)}
        if self.layout == "packed":
            zeros = (words(rows), columns) if rows > 1 else self.blocks
            return {**shapes, "codes": (outputs, words(inputs)), "zeros": zeros}
        codes = (inputs, words(outputs)) if self.layout == "awq" else (words(inputs), outputs)
        return {**shapes, "codes": codes, "scales": (columns, rows), "zeros": (columns, words(rows))}

    def unpack(self, tensors: Mapping[str, Tensor]) -> Matrix:
        """From its tensors, by their role."""
        (outputs, inputs), (codes, scales, zeros) = self.shape, self._unpacked(tensors)
        if not self.has_zeros:
            # Writers store the middle code in either version of GPTQ's way, whichever the config names.
            if not (zeros == 0).all() and not (zeros == (1 if self.layout == "gptq" else -1)).all():
                raise CheckpointError(
                    "quantization_config says that the weights are symmetric, but they are not."
                )
            zeros = torch.zeros_like(zeros)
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
        codes, scales, zeros = tensors["codes"], _scales(tensors) * self.unit, tensors.get("zeros")
        if self.layout == "fp4":
            values = torch.tensor([*_DOUBLED_FP4, *(-each for each in _DOUBLED_FP4)], dtype=torch.int8)
            codes, scales = values[_unsigned_fields(codes, 4).int()], scales / 2
        elif self.layout == "packed":
            codes = self._fields(codes)
            zeros = self._fields(zeros.T).T if zeros is not None and self.blocks[0] > 1 else zeros
        elif self.layout not in ("int8", "fp8"):
            codes = self._fields(codes).T if self.layout == "awq" else self._fields(codes.T)
            # The first version of GPTQ stores each zero less one.
            scales, zeros = scales.T, self._fields(tensors["zeros"], int(self.layout == "gptq")).T
        zeros = (
            torch.zeros(self.blocks) if zeros is None else zeros.reshape(-1, self.blocks[1])[: self.blocks[0]]
        )
        return codes[: self.shape[0], : self.shape[1]], scales.reshape(self.blocks), zeros.float()

    def _fields(self, words: Tensor, more: int = 0) -> Tensor:
        """Unpacks each row of int32, and takes off half of the range."""
        fields, half = _unsigned_fields(words, self.bits), 1 << (self.bits - 1)
        if self.layout == "awq":
            fields = fields.view(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(1)
        return (((fields + more) & (2 * half - 1)) - half).view(torch.int8)


def _unsigned_fields(words: Tensor, bits: int) -> Tensor:
    """Each row is a stream of bits, the lowest first."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(1)
    starts = torch.arange(data.shape[1] * 8 // bits) * bits
    pairs = data.short() | functional.pad(data[:, 1:], (0, 1)).short() << 8
    return (pairs[:, starts // 8] >> (starts % 8).short() & (1 << bits) - 1).byte()


def _scales(tensors: Mapping[str, Tensor]) -> Tensor:
    """In float32, with any that holds for the whole matrix. Those that are bytes are exponents."""
    scales = tensors["scales"]
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    return scales * float(tensors.get("factor", 1)) / float(tensors.get("divisor", 1))
