"""Runs each CUDA kernel beside PyTorch, since a GPU, a driver or a release of Triton may make one wrong."""

from collections.abc import Callable, Iterator, Mapping
from typing import get_args

import torch
from torch import Tensor

from foveal.core.step import PAGE_TOKENS
from foveal.ops.backend import Activation, Backend, Batch, Heads, Lengths, Linear, Norm, RotaryTable
from foveal.ops.cuda.layout import Layout, lay_out
from foveal.ops.cuda.transfers import upload
from foveal.ops.torch_backend import TorchBackend

_ROUNDINGS = 4  # the error that a row may have, in units of its type's precision
_WIDTH = 200  # which fills no block


class _Trial:
    """Gives every back end the same inputs, which each type of floats holds exactly."""

    def __init__(self, ops: Backend) -> None:
        self.ops, self._generator = ops, torch.Generator().manual_seed(0)

    def codes(self, *shape: int) -> Tensor:
        return torch.randint(-127, 128, shape, generator=self._generator, dtype=torch.float32)

    def rows(self, *shape: int) -> Tensor:
        return (self.codes(*shape) / 64).to(self.ops.device, self.ops.dtype)

    def norm(self, width: int, centered: bool = False) -> Norm:
        weight, bias = self.rows(2, width).float()
        return Norm(1 + weight / 4, bias if centered else None, 1e-6, centered)

    def linear(self, outputs: int, inputs: int) -> Linear:
        codes = self.codes(outputs, inputs)
        codes[:, ::32] = 127  # so that int8 holds them exactly too
        return Linear(self.ops.pack_quantized(codes / 1024), self.rows(outputs))


def _rotary(dim: int) -> RotaryTable:
    return RotaryTable(torch.logspace(0, -4, dim // 2), torch.zeros(dim // 2, dtype=torch.int64))


def _norms(trial: _Trial) -> Iterator[Tensor]:
    for centered in (False, True):
        yield trial.ops.norm(trial.rows(5, _WIDTH) + 1, trial.norm(_WIDTH, centered))


def _products(trial: _Trial) -> Iterator[Tensor]:
    """The int8 product has a shape of block for few rows, for more, and for many."""
    layer, up = trial.linear(72, _WIDTH), trial.linear(72, _WIDTH)
    for rows in (40, 260):
        yield trial.ops.linear(trial.rows(rows, _WIDTH), layer)
    for activation in get_args(Activation):
        x, residual = trial.rows(3, _WIDTH), trial.rows(3, 72)
        yield trial.ops.linear(x, layer, activation=activation, up=up, residual=residual)


def _tower_attention(trial: _Trial) -> Iterator[Tensor]:
    """The second call replays a graph."""
    ops, heads, dim = trial.ops, 2, 72

    def forward(qkv: Tensor, rotation: Tensor, lengths: Lengths) -> Tensor:
        query, key, value = qkv.chunk(3, dim=1)
        return ops.attention(query, key, value, heads, lengths, lengths, rotation)

    tower = ops.capture_vision(forward, 1)
    for lengths in ([5, 140], [70, 9, 30]):
        rows = sum(lengths)
        rotation = ops.rotation(torch.arange(rows)[None], _rotary(dim))
        yield tower(rows, trial.rows(rows, 3 * heads * dim), rotation, lengths)


def _decoder_attention(trial: _Trial) -> Iterator[Tensor]:
    """Prompts beyond any graph, chunks within one, and two steps of decoding, whose keys are split."""
    ops, heads, table = trial.ops, Heads(4, 2, 128), _rotary(128)
    width, each = heads.query * heads.dim, 320 // PAGE_TOKENS
    qkv, norms = trial.linear(2 * width, width), (trial.norm(heads.dim), trial.norm(heads.dim))
    cache, pages = ops.new_cache(2 * each, heads), [range(0, 2 * each, 2), range(2 * each - 1, 0, -2)]

    def forward(x: Tensor, batch: Batch) -> Tensor:
        return ops.paged_attention(ops.linear(x, qkv), cache, heads, batch, *norms)

    decoder, starts = ops.capture(forward, width, [table]) if ops.captures else forward, [0, 0]
    for counts in ([200, 60], [5, 60], [1, 1], [1, 1]):
        ends = [start + count for start, count in zip(starts, counts, strict=True)]
        positions = torch.cat([torch.arange(*span) for span in zip(starts, ends, strict=True)])
        layout = Layout.of(upload(lay_out(starts, counts, pages, heads), ops.device))
        batch = Batch.of({table: ops.rotation(positions[None], table)}, starts, counts, pages, layout=layout)
        yield decoder(trial.rows(len(positions), width), batch)
        starts = ends


_KERNELS: Mapping[str, Callable[[_Trial], Iterator[Tensor]]] = {
    "norms": _norms,
    "linear layers": _products,
    "a tower's attention": _tower_attention,
    "a decoder's attention": _decoder_attention,
}


def fault_of(ops: Backend) -> str | None:
    """What is wrong with this back end, if any op is further from float32 than rounding explains."""
    bound = _ROUNDINGS * max(torch.finfo(ops.dtype).eps, torch.finfo(torch.float16).eps)
    for name, results in _KERNELS.items():
        try:
            for own, exact in zip(results(_Trial(ops)), results(_Trial(TorchBackend())), strict=True):
                errors = (own.float().cpu() - exact).norm(dim=1) / exact.norm(dim=1)
                if not (errors <= bound).all():  # which NaN is not
                    return f"The CUDA kernels for {name} give wrong results here"
        except Exception as error:  # Triton's compiler and its launcher raise many types
            cause = str(error).strip().partition("\n")[0]
            return f"The CUDA kernels for {name} fail here ({type(error).__name__}: {cause})"
    return None
