"""A model that is too large. The weights' files are sparse, and take no room."""

import json
import shutil
import sys
from functools import partial

import pytest

from tests.support.processes import finished, limit_address_space

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory differently")


def with_a_tensor_of(size, model, folder):
    shutil.copytree(model, folder)
    header = json.dumps({"vast": {"dtype": "F16", "shape": [size // 2], "data_offsets": [0, size]}}).encode()
    with (folder / "vast.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    (folder / "model.safetensors").rename(folder / "rest.safetensors")  # or the index would not be read
    index = {"weight_map": {"vast": "vast.safetensors", "the rest": "rest.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def test_a_model_that_is_larger_than_any_memory_is_refused_with_both_sizes(tiny_llama, tmp_path):
    status, _, [line] = finished("ask", "Hi", "-m", with_a_tensor_of(8 * 10**12, tiny_llama, tmp_path / "m"))
    assert (status, "needs 8000.00 GB, but only" in line) == (1, True), line


@pytest.mark.parametrize(
    "size", [0, 2**30, 20 * 2**20], ids=["its matrices", "its file", "PyTorch's mapping"]
)
def test_a_limit_on_the_address_space_is_reported_as_a_lack_of_memory(tiny_llama, tmp_path, size):
    folder = with_a_tensor_of(size, tiny_llama, tmp_path / "m") if size else tiny_llama
    status, _, [line] = finished("ask", "Hi", "-m", folder, first=partial(limit_address_space, 2**25))
    assert (status, "not enough memory" in line) == (1, True), line
