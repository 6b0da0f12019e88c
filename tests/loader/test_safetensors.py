"""The reader of safetensors files, against the package that writes them."""

import json

import pytest
import torch
from safetensors.torch import save, save_file

from foveal import CheckpointError
from foveal.loader.safetensors.files import tensors_in
from foveal.loader.tensors import OpenFiles

TYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float8_e4m3fn]
TYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def test_every_type_and_shape_comes_back(tmp_path):
    saved = {
        f"{dtype} {shape}": (torch.rand(shape) * 100).to(dtype)
        for dtype in TYPES
        for shape in [(), (0, 2), (3,), (5, 1, 3)]
    }
    save_file(saved, path := tmp_path / "all.safetensors", {"format": "pt"})
    read = {tensor.name: tensor.read(OpenFiles()) for tensor in tensors_in(path)}
    torch.testing.assert_close(read, saved, rtol=0, atol=0)


def with_header(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**changes):
    return {"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **changes}}


@pytest.mark.parametrize("padding", range(4))
def test_a_header_need_not_align_the_tensors(tmp_path, padding):
    header = {**entry(), "__metadata__": {"note": " " * padding}}
    (path := tmp_path / "odd.safetensors").write_bytes(with_header(header, torch.ones(2).numpy().tobytes()))
    tensor = tensors_in(path)[0].read(OpenFiles())
    assert tensor.tolist() == [1, 1]
    assert tensor.data_ptr() % 4 == 0


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"version https://git-lfs.github.com/spec/v1",
        save({"a": torch.ones(2)})[:-1],
        save({"a": torch.ones(2)}) + b"more",
        with_header([], b""),
        with_header(entry(shape=[3]), bytes(8)),
        with_header(entry(shape=[-1, -2]), bytes(8)),
        with_header(entry(shape=[2.0]), bytes(8)),
        with_header(entry(data_offsets=[4, 12]), bytes(12)),
    ],
    ids=range(9),
)
def test_a_damaged_file_is_refused(tmp_path, content):
    (path := tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match="is damaged or cut short"):
        tensors_in(path)
