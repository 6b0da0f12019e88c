"""Ranks in real processes give what one process gives."""

from functools import cache, partial

import pytest
import torch
import transformers

from foveal import LLM, ConfigError, LoRARequest
from tests.support.adapters import linear_names, save_adapter
from tests.support.checkpoints import save_idefics3, save_llama
from tests.support.engines import ledger, noise, user
from tests.support.families import save_family
from tests.support.gguf_files import Converted
from tests.support.minicpmv import save_minicpmv
from tests.support.quantized import by_layout
from tests.support.qwen import save_qwen, save_qwen_vl
from tests.support.ranks import BOTH, PIPELINE, SMOLVLM, TENSOR, UNSPLIT, Yardstick, logprobs

pytestmark = pytest.mark.usefixtures("_forked_launchers")

TEXTS = [user("What is a bridge? " * 3), user("Hi"), user("Describe the colours.")]
PICTURES = [user(noise(), "What is this?", noise(60, 90, seed=1)), user("Hi"), user(noise(seed=2), "And?")]
# Each with its way to save one, and the class that PEFT adapts.
FAMILIES = {
    "llama": (partial(save_llama, attention_bias=True, mlp_bias=True, intermediate_size=81), "CausalLM"),
    "qwen2": (partial(save_qwen, generation="2", tie_word_embeddings=True), "CausalLM"),
    "qwen3": (partial(save_qwen, generation="3"), "CausalLM"),
    "idefics3": (save_idefics3, "ImageTextToText"),
    "qwen2.5-vl": (partial(save_qwen_vl, generation="2.5"), "ImageTextToText"),
    "qwen3-vl": (partial(save_qwen_vl, generation="3"), "ImageTextToText"),  # DeepStack spans its stages
    "minicpmv": (save_minicpmv, None),
}
_ADAPTERS = {
    "llama": {"use_dora": True},
    "qwen2.5-vl": {"modules_to_save": ["merger", "embed_tokens", "lm_head"]},
}
OPTIONS = {"max_num_batched_tokens": 40}  # so that chunks end inside units


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    @cache
    def prepare(family, **options):
        (save, kind), folder = FAMILIES[family], tmp_path_factory.mktemp("model")
        save(folder)
        adapter = None
        if kind:
            model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)
            targets = [name for name in linear_names(model) if name != "lm_head" or family != "qwen2"]
            save_adapter(model, folder / "adapter", targets, **_ADAPTERS.get(family, {}))
            adapter = LoRARequest("everywhere", 1, folder / "adapter")
        conversations = TEXTS if kind == "CausalLM" else PICTURES
        measure = partial(logprobs, conversations=conversations, lora_request=[None, adapter, adapter])
        return folder, Yardstick(folder, measure, **OPTIONS, **options)

    return prepare


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        pytest.param("qwen3.5", PIPELINE, marks=pytest.mark.slow),
        ("qwen3.5-moe", BOTH),
        ("gemma-e", TENSOR),
        pytest.param("gemma-moe", BOTH, marks=pytest.mark.slow),
        ("glm-ocr", TENSOR),
    ],
    ids=str,
)
def test_recurrent_windowed_and_sparse_layers(tmp_path, name, sizes):
    model = transformers.AutoModelForImageTextToText.from_pretrained(save_family(tmp_path, name))
    save_adapter(
        model, tmp_path / "adapter", [each for each in linear_names(model) if "language_model" in each]
    )
    adapters = [None, *[LoRARequest("decoder", 1, tmp_path / "adapter")] * 2]
    options = OPTIONS | {"max_model_len": 512}
    yardstick = Yardstick(
        tmp_path, partial(logprobs, conversations=PICTURES, lora_request=adapters), **options
    )
    with LLM(tmp_path, **options, **sizes) as llm:
        yardstick.check(llm)
        yardstick.check(llm)  # from its caches
    if name == "gemma-e":
        with pytest.raises(ConfigError, match="pipeline_parallel_size must be 1"):
            LLM(tmp_path, **options, **PIPELINE)


def test_a_quantised_checkpoint(tmp_path):
    """The ranks' parts of the inner width start at a run of codes, and those of the heads do not."""
    source = save_llama(tmp_path / "source", intermediate_size=128)
    folder, _ = by_layout(source, tmp_path, {"quant_method": "awq", "bits": 4, "group_size": 32})
    with LLM(folder, **BOTH) as llm:
        Yardstick(folder, partial(logprobs, conversations=TEXTS)).check(llm)


def test_a_gguf_model(tmp_path):
    source = save_idefics3(tmp_path / "source", hidden_size=64, intermediate_size=128)
    path = Converted(source, lambda name: "Q8_0" if "v_proj" in name else "Q4_1").save(tmp_path)
    with LLM(path, **BOTH) as llm:
        Yardstick(path, partial(logprobs, conversations=PICTURES)).check(llm)


@pytest.mark.parametrize("sizes", [TENSOR, PIPELINE, BOTH], ids=["tensor", "pipeline", "both"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_and_without_an_adapter(prepare, family, sizes):
    folder, yardstick = prepare(family)
    with LLM(folder, **OPTIONS, **sizes) as llm:
        yardstick.check(llm)
        assert ledger(llm) == (0, 0, 0)


def test_more_tensor_ranks_than_key_value_heads_and_no_batch_or_cache_changes_a_bit(prepare):
    folder, yardstick = prepare("qwen3")
    with LLM(folder, **OPTIONS, tensor_parallel_size=4) as llm:
        yardstick.check(llm)
        llm.reset_prefix_cache()
        together = logprobs(llm, TEXTS)
        assert torch.equal(together, torch.cat([logprobs(llm, each) for each in TEXTS]))


def test_deepstack_passes_through_a_middle_stage(prepare):
    folder, yardstick = prepare("qwen3-vl")
    with LLM(folder, **OPTIONS, pipeline_parallel_size=3) as llm:
        yardstick.check(llm)


@pytest.mark.parametrize("sizes", [TENSOR, PIPELINE], ids=["tensor", "pipeline"])
def test_quantized_weights(prepare, sizes):
    folder, yardstick = prepare("qwen2", quantization="int8")
    with LLM(folder, **OPTIONS, **sizes, quantization="int8") as llm:
        yardstick.check(llm)


def test_float32_differs_only_by_the_order_of_its_sums(prepare):
    folder, _ = prepare("idefics3")
    expected = logprobs(LLM(folder, dtype="float32"), PICTURES)
    with LLM(folder, dtype="float32", **BOTH) as llm:
        # Reordering n terms moves a sum by at most n epsilons of its scale, and the longest has 80.
        tolerance = 80 * torch.finfo(torch.float32).eps * expected.abs().max()
        assert (logprobs(llm, PICTURES) - expected).abs().max() <= tolerance


@pytest.mark.real_weights
@pytest.mark.slow
def test_smolvlm(smolvlm_yardstick):
    for sizes in ({"tensor_parallel_size": 3}, PIPELINE):
        with LLM(SMOLVLM, **UNSPLIT, **sizes) as llm:
            smolvlm_yardstick.check(llm)
