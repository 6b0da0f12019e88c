from pathlib import Path
from unittest import mock

import psutil
import pytest

from foveal import LLM, ConfigError
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.loader.tensors import OpenFiles
from foveal.models.registry import family_of
from foveal.ops.cpu_backend import CpuBackend, instruction_sets
from foveal.worker.loading import dry_run, load_model
from tests.support.checkpoints import save_idefics3, save_llama
from tests.support.minicpmv import save_minicpmv
from tests.support.qwen import save_qwen_vl

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="there are no native kernels")

SAVERS = {
    "tied": lambda folder: save_llama(folder, tie_word_embeddings=True),
    "idefics3": save_idefics3,
    "minicpmv": save_minicpmv,
    "qwen2.5-vl": lambda folder: save_qwen_vl(folder, "2.5"),
    "qwen3-vl": lambda folder: save_qwen_vl(folder, "3", tied=True),
}


class Counting(CpuBackend):
    """Adds up the matrices that are really packed, by the back end's own account of each one's size."""

    total = 0

    def pack_as(self, role, *parts):
        self.total += self.bytes_as(role, sum(map(len, parts)), parts[0].shape[1], None)
        return super().pack_as(role, *parts)


@pytest.mark.parametrize("quantization", ["int4", "w8a8"])
@pytest.mark.parametrize("name", SAVERS)
def test_the_dry_run_reads_nothing_and_counts_what_loading_packs(tmp_path, name, quantization):
    SAVERS[name](tmp_path)
    checkpoint = SafetensorsCheckpoint(str(tmp_path))
    family, backend = family_of(checkpoint), Counting(next(iter(instruction_sets())), quantization)
    with mock.patch.object(OpenFiles, "mapped", side_effect=AssertionError):
        needed = dry_run(checkpoint, checkpoint.tensors(), family, backend)
    load_model(checkpoint, family, backend)
    assert needed == backend.total > 0


def test_weights_are_opened_once_for_their_header_and_once_for_all_their_tensors(tiny_llama):
    with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as opened:
        llm = LLM(tiny_llama)
    assert [call.args[0].name for call in opened.call_args_list].count("model.safetensors") == 2
    assert str(tiny_llama / "model.safetensors") not in [file.path for file in psutil.Process().open_files()]
    llm.close()


def test_a_model_that_fits_only_when_quantized(tiny_llama, monkeypatch):
    free = sum(path.stat().st_size for path in tiny_llama.glob("*.safetensors")) * 3 // 8  # 12 bits a weight
    monkeypatch.setattr("foveal.worker.loading.available_bytes", lambda *_: free)
    with pytest.raises(ConfigError, match="are free"):
        LLM(tiny_llama)
    assert LLM(tiny_llama, quantization="int4", max_model_len=16).generate("a")[0].finished
