"""The CUDA back end's two places to run: a GPU, and a CPU under Triton's interpreter."""

import os
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs an NVIDIA GPU, and `-m gpu`, without which it is hidden"
)
interpreted = [pytest.mark.triton, needs_triton]
ON_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])
DEVICES = [pytest.param("cpu", marks=interpreted, id="interpreter"), ON_GPU]


def use_triton(monkeypatch):
    """The interpreter would take seconds at each start to check the kernels."""
    monkeypatch.setenv("FOVEAL_BACKEND", "triton")
    if not torch.cuda.is_available():
        monkeypatch.setattr("foveal.ops.selection.fault_of", lambda _: None)


def cuda_backend(device, quantization=None):
    """The interpreter cannot multiply bfloat16, and float32 lets it be held to tight bounds."""
    from foveal.ops.cuda.backend import CudaBackend

    assert (os.environ.get("TRITON_INTERPRET") == "1") == (device != "cuda")
    return CudaBackend(device, torch.float32 if device == "cpu" else torch.bfloat16, quantization)


class FromHost:
    """A back end on any device and in any type, which takes and gives float32 on the CPU."""

    def __init__(self, ops):
        self._ops = ops

    def __getattr__(self, name):
        return getattr(self._ops, name)

    def embed(self, table, ids):
        return self._ops.embed(table, ids).float().cpu()

    def rotation(self, positions, table):
        return self._ops.rotation(positions, table).cpu()

    def norm(self, x, norm):
        return self._ops.norm(self._rows(x), self._norm(norm)).float().cpu()

    def linear(self, x, layer, *, norm=None, activation=None, up=None, residual=None):
        layer, up = (each and replace(each, bias=self._rows(each.bias)) for each in (layer, up))
        fused = {
            "norm": self._norm(norm),
            "activation": activation,
            "up": up,
            "residual": self._rows(residual),
        }
        return self._ops.linear(self._rows(x), layer, **fused).float().cpu()

    def attention(self, query, key, value, heads, query_lengths, key_lengths, rotation=None):
        rows = map(self._rows, (query, key, value))
        return (
            self._ops.attention(*rows, heads, query_lengths, key_lengths, self._moved(rotation)).float().cpu()
        )

    def paged_attention(self, qkv, cache, heads, batch, *norms):
        batch = replace(batch, rotations={table: self._moved(x) for table, x in batch.rotations.items()})
        return (
            self._ops.paged_attention(self._rows(qkv), cache, heads, batch, *map(self._norm, norms))
            .float()
            .cpu()
        )

    def _moved(self, x):
        return None if x is None else x.to(self.device)

    def _rows(self, x):
        return None if x is None else x.to(self.device, self.dtype)

    def _norm(self, norm):
        return norm and replace(norm, weight=self._moved(norm.weight), bias=self._moved(norm.bias))
