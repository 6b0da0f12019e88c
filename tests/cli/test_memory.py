"""A model that is too large. The weights' files are sparse, and take no room."""

import json
import math
import shutil
import sys
from functools import partial

import pytest
from safetensors.numpy import load_file, save_file

from tests.support.processes import finished, limit_address_space

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory differently")


def with_a_tensor_of(size, model, folder):
    """Its embedding, which is also its head, has about this many bytes."""
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    shape = [size // 2 // config["hidden_size"], config["hidden_size"]]
    config |= {"vocab_size": shape[0], "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    entry = {"dtype": "F16", "shape": shape, "data_offsets": [0, 2 * math.prod(shape)]}
    header = json.dumps({"model.embed_tokens.weight": entry}).encode()
    with (folder / "vast.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(file.tell() + 2 * math.prod(shape) - 2)
        file.write(b"\x00\x3c")  # A file that ends in zeros is taken for an unfinished download.
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: tensors[name] for name in tensors if "norm" in name or "layers" in name},
        folder / "rest.safetensors",
    )
    (folder / "model.safetensors").unlink()  # or the index would not be read
    index = {"weight_map": {"vast": "vast.safetensors", "the rest": "rest.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def test_a_model_that_is_larger_than_any_memory_is_refused_with_both_sizes(tiny_llama, tmp_path):
    folder = with_a_tensor_of(4 * 10**12, tiny_llama, tmp_path / "m")
    status, _, [line] = finished("ask", "Hi", "-m", folder, "--dtype", "float32")  # which doubles it
    assert (status, "needs 8000.00 GB, but only" in line) == (1, True), line


@pytest.mark.parametrize(
    "size", [0, 2**30, 20 * 2**20], ids=["its matrices", "its file", "its file and its matrices"]
)
def test_a_limit_on_the_address_space_is_reported_as_a_lack_of_memory(tiny_llama, tmp_path, size):
    folder = with_a_tensor_of(size, tiny_llama, tmp_path / "m") if size else tiny_llama
    status, _, [line] = finished("ask", "Hi", "-m", folder, first=partial(limit_address_space, 2**25))
    assert (status, "not enough memory" in line) == (1, True), line
