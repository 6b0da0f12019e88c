"""Compiles the kernels that a model of real sizes launches, without a GPU. Prints a line of JSON for each.

A process of its own, as Triton chooses between compiler and interpreter when it is imported.
"""

import json
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from foveal.ops.backend import Batch, Heads, Linear, Norm
from foveal.ops.cuda.backend import CudaBackend


def launch_everything():
    ops = CudaBackend("meta", torch.bfloat16, "int8")

    def rows(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def norm(width, centered=False):
        weight = rows(width, dtype=torch.float32)
        return Norm(weight, weight if centered else None, 1e-6, centered)

    x, wide = rows(4, 2048), Linear(ops.pack(rows(2048, 2048)))
    ops.linear(x, wide, norm=norm(2048), activation="silu", up=wide)
    ops.linear(x, wide, norm=norm(2048, centered=True), activation="gelu", residual=x)
    for count in (4, 300):
        ops.linear(rows(count, 2048), Linear(ops.pack_quantized(rows(96, 2048)), rows(96)))
    for dim in (64, 80):
        patches = rows(64, 16 * dim)
        ops.attention(patches, patches, patches, 16, [64], [64], rows(64, dim, dtype=torch.float32))
    heads = Heads(28, 4, 128)
    for count in (1, 300):  # split and merged, and then whole
        batch = Batch([900], [count], [range(99)], {None: rows(count, 128, dtype=torch.float32)})
        ops.paged_attention(
            rows(count, 36 * 128), ops.new_cache(99, heads), heads, batch, norm(128), norm(128)
        )


def main():
    run, driver = triton.JITFunction.run, mock.Mock()
    driver.get_current_stream.return_value = 0
    triton.runtime.driver.set_active(driver)

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        facts = {"name": kernel.name, "arch": kernel.metadata.target.arch, "shared": kernel.metadata.shared}
        facts["types"] = kernel.src.signature
        print(
            json.dumps(
                facts | {"bytes": len(kernel.asm["cubin"]), "tensor_cores": "mma" in kernel.asm["ptx"]}
            )
        )

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for arch in (80, 90):
            driver.get_current_device.return_value = arch
            driver.get_current_target.return_value = GPUTarget("cuda", arch, 32)
            launch_everything()


if __name__ == "__main__":
    main()
