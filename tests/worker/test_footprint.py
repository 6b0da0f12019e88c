import pytest

from foveal import LLM, ConfigError
from foveal.loader.checkpoint import Checkpoint
from foveal.models.registry import family_of
from foveal.ops.cpu_backend import CpuBackend, instruction_sets
from foveal.worker.loading import load_model
from foveal.worker.memory import packed_bytes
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
    """Counts each weight that is quantised as no bytes, and notes how many there were."""

    quantized = 0

    def pack_quantized(self, *parts):
        self.quantized += sum(part.numel() for part in parts)
        return super().pack_quantized(*parts)

    def quantized_bytes(self, outputs, inputs):
        return 0


@pytest.mark.parametrize("name", SAVERS)
def test_the_estimate_narrows_the_matrices_that_loading_does(tmp_path, name):
    SAVERS[name](tmp_path)
    checkpoint, backend = Checkpoint(str(tmp_path)), Counting(next(iter(instruction_sets())), "int4")
    family = family_of(checkpoint)
    _, weights = load_model(checkpoint, family, backend)
    assert backend.quantized
    assert packed_bytes(weights.shapes(), backend) == 2 * (weights.parameter_count() - backend.quantized)


def test_a_model_that_fits_only_when_quantized(tiny_llama, monkeypatch):
    free = sum(path.stat().st_size for path in tiny_llama.glob("*.safetensors")) * 3 // 8  # 12 bits a weight
    monkeypatch.setattr("foveal.worker.loading.available_bytes", lambda *_: free)
    with pytest.raises(ConfigError, match="are free"):
        LLM(tiny_llama)
    assert LLM(tiny_llama, quantization="int4", max_model_len=16).generate("a")[0].finished
