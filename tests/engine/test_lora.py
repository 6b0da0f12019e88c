import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, LoRARequest, RequestError
from foveal.lora import store as lora_store
from tests.support.adapters import linear_names, save_adapter
from tests.support.engines import bits, greedy, mean_kl, noise, recorded_logits, user
from tests.support.minicpmv import prompt_of, save_minicpmv
from tests.support.qwen import save_qwen_vl
from tests.support.server import latched, wait_until

MESSAGES = user(noise(84, 56), "What is in this picture?")
TEXT_ONLY = greedy(allowed_token_ids=list(range(256)))  # transformers would take a pad for the prompt's
DECODER = r".*text_model.*\.(q_proj|v_proj|up_proj)"


def base_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def request_for(folder):
    return LoRARequest("adapter", 1, folder)


def run(llm, adapter):
    with recorded_logits() as rows:
        [output] = llm.chat(MESSAGES, TEXT_ONLY, lora_request=request_for(adapter))
    return output.prompt_token_ids + output.outputs[0].token_ids[:-1], torch.stack(rows)


@pytest.fixture(scope="module")
def adapters(tiny_smolvlm, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, (name, targets) in enumerate(
        {"decoder": DECODER, "other": DECODER, "tower": ["fc1"], "all": "all-linear"}.items()
    ):
        save_adapter(base_model(tiny_smolvlm), root / name, targets, seed=seed)
    return root


@pytest.mark.parametrize("family", ["smolvlm", "2", "2.5", "3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 7, r"^model\.vis.*": 2},
            "alpha_pattern": {"1.mlp.up_proj": 1},
        },
    ],
    ids=["plain", "rsLoRA with patterns"],
)
def test_an_adapter_on_every_part_equals_peft(tiny_smolvlm, tmp_path, family, settings):
    folder = tiny_smolvlm if family == "smolvlm" else save_qwen_vl(tmp_path / "model", family)
    model = base_model(folder)
    adapted = save_adapter(model, tmp_path / "adapter", linear_names(model), **settings)
    inputs = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )

    def expected(ids):
        longer = {**inputs, "input_ids": torch.tensor([ids]), "attention_mask": None}
        if "mm_token_type_ids" in inputs:
            longer["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, 3))
        return adapted(**longer).logits[0, -4:]

    ids, logits = run(LLM(folder, dtype="float32"), tmp_path / "adapter")
    torch.testing.assert_close(logits, expected(ids), atol=1e-4, rtol=0)
    ids, logits = run(LLM(folder), tmp_path / "adapter")
    assert mean_kl(expected(ids), logits) < 2e-5


def test_minicpmv_equals_peft(tmp_path):
    oracle = save_minicpmv(tmp_path)
    save_adapter(oracle, tmp_path / "adapter", r"(llm|vpm)\..*_proj|resampler\.kv_proj")
    llm = LLM(tmp_path, dtype="float32")
    ids, logits = run(llm, tmp_path / "adapter")
    torch.testing.assert_close(
        logits, oracle.logits(ids, prompt_of(llm, MESSAGES).spans)[-4:], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_adapters_and_the_base_model_share_a_batch(tiny_smolvlm, adapters, dtype):
    requests = [
        name and request_for(adapters / name) for name in ("all", None, "decoder", "other", "all", "tower")
    ]
    mixed = LLM(tiny_smolvlm, dtype=dtype, max_loras=1).chat([MESSAGES] * 6, greedy(), lora_request=requests)
    alone = [
        LLM(tiny_smolvlm, dtype=dtype).chat(MESSAGES, greedy(), lora_request=each)[0] for each in requests
    ]
    assert len({repr(bits(output)) for output in alone}) == 5
    for ours, expected in zip(mixed, alone, strict=True):
        assert ours.outputs[0].cumulative_logprob == pytest.approx(
            expected.outputs[0].cumulative_logprob, abs=1e-4
        )
        assert dtype == "float32" or bits(ours) == bits(expected)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_adapters_update_quantized_weights(tiny_smolvlm, adapters, quantization):
    requests = [request_for(adapters / "all"), None, request_for(adapters / "decoder")]
    mixed = LLM(tiny_smolvlm, quantization=quantization).chat([MESSAGES] * 3, greedy(), lora_request=requests)
    eager = LLM(tiny_smolvlm, quantization=quantization, enforce_eager=True)
    alone = [bits(eager.chat(MESSAGES, greedy(), lora_request=each)[0]) for each in requests]
    assert len(set(map(repr, alone))) == 3
    assert [bits(output) for output in mixed] == alone


def test_caches_go_by_what_an_adapter_changes(tiny_smolvlm, adapters, tmp_path):
    llm = LLM(tiny_smolvlm)
    llm.chat(MESSAGES, greedy())

    def reuse(folder):
        [output] = llm.chat(MESSAGES, greedy(), lora_request=request_for(folder))
        return bool(output.num_cached_tokens), not output.media[0].num_encoded_units

    assert reuse(adapters / "decoder") == (False, True)
    assert reuse(adapters / "tower") == (False, False)
    assert reuse(shutil.copytree(adapters / "tower", tmp_path / "copy")) == (True, True)


def test_an_adapter_replaced_under_its_old_name_meets_nothing_stale(tiny_smolvlm, adapters, tmp_path):
    llm, request = LLM(tiny_smolvlm), request_for(tmp_path)
    for name in ("tower", "all", "decoder", "other"):
        shutil.copytree(adapters / name, tmp_path, dirs_exist_ok=True)
        expected = LLM(tiny_smolvlm).chat(MESSAGES, greedy(), lora_request=request_for(adapters / name))
        assert bits(llm.chat(MESSAGES, greedy(), lora_request=request)[0]) == bits(expected[0])


def test_hidden_states_and_prompt_logprobs_follow_the_adapter(tiny_smolvlm, tmp_path):
    adapted = save_adapter(base_model(tiny_smolvlm), tmp_path, r"lm_head|.*text_model.*o_proj")
    llm, request = LLM(tiny_smolvlm, dtype="float32"), request_for(tmp_path)
    [output] = llm.generate("A river", greedy(1, prompt_logprobs=0), lora_request=request)
    expected = adapted(input_ids=torch.tensor([output.prompt_token_ids]), output_hidden_states=True)
    logprob = expected.logits[0, -2].log_softmax(0)[output.prompt_token_ids[-1]]
    assert output.prompt_logprobs[-1][output.prompt_token_ids[-1]].logprob == pytest.approx(
        float(logprob), abs=1e-4
    )
    last = torch.nn.functional.normalize(expected.hidden_states[-1][0, -1], dim=0)
    assert llm.embed("A river", lora_request=request)[0].outputs.embedding == pytest.approx(
        last.tolist(), abs=1e-5
    )


def test_an_adapter_that_was_trained_beneath_the_language_head(tiny_llama, tmp_path):
    adapted = save_adapter(transformers.AutoModel.from_pretrained(tiny_llama), tmp_path, ["v_proj"])
    [output] = LLM(tiny_llama, dtype="float32").embed("A river", lora_request=request_for(tmp_path))
    last = adapted(input_ids=torch.tensor([output.prompt_token_ids])).last_hidden_state[0, -1]
    assert output.outputs.embedding == pytest.approx((last / last.norm()).tolist(), abs=1e-5)


Q = "base_model.model.model.text_model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("tensors", "settings", "options", "message"),
    [
        (
            {f"{Q}.lora_magnitude_vector": torch.ones(48)},
            {},
            {},
            "cannot be applied: .*lora_magnitude_vector",
        ),
        (
            {"base_model.model.lm_head.weight": torch.ones(2, 2)},
            {},
            {},
            r"cannot be applied: .*lm_head\.weight",
        ),
        ({"elsewhere.lora_A.weight": torch.ones(4, 48)}, {}, {}, "cannot be applied: elsewhere"),
        ({f"{Q}.lora_B.weight": None}, {}, {}, "q_proj has only lora_A"),
        ({f"{Q}.lora_B.weight": torch.ones(47, 4)}, {}, {}, r"\[47, 4\]"),
        ({f"{Q}.lora_B.weight": torch.full((48, 4), torch.nan)}, {}, {}, "not finite"),
        ({}, {"use_dora": True}, {}, "use_dora"),
        ({}, {"init_lora_weights": "pissa"}, {}, "changes the base model"),
        ({}, {"init_lora_weights": "lora_ga"}, {}, "changes the base model"),
        ({}, {"peft_type": "IA3"}, {}, "IA3"),
        ({}, {"r": 0}, {}, "misstates"),
        ({}, {}, {"max_lora_rank": 2}, "max_lora_rank is 2"),
        ({}, {}, {"enable_lora": False}, "enable_lora"),
        ({}, {}, {"enable_tower_connector_lora": False}, "enable_tower_connector_lora"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_is_applied_whole_or_refused(
    tiny_smolvlm, adapters, tmp_path, tensors, settings, options, message
):
    saved = load_file(adapters / "all/adapter_model.safetensors") | tensors
    save_file({name: x for name, x in saved.items() if x is not None}, tmp_path / "adapter_model.safetensors")
    config = json.loads((adapters / "all/adapter_config.json").read_text()) | settings
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(RequestError, match=message):
        LLM(tiny_smolvlm, **options).generate("x", lora_request=request_for(tmp_path))


def test_a_slow_adapter_delays_no_other_and_downloads_on_no_planning_thread(
    tiny_smolvlm, adapters, monkeypatch
):
    store = LLM(tiny_smolvlm)._engine.adapters
    loaded = store.get(request_for(adapters / "decoder"))
    with ThreadPoolExecutor(3) as pool, latched(lora_store, "read_adapter") as held:
        slow = [pool.submit(store.get, request_for(adapters / "other")) for _ in range(2)]
        wait_until(lambda: held)
        assert pool.submit(store.get, request_for(adapters / "decoder")).result(10) is loaded
    assert slow[0].result() is slow[1].result()
    assert [store.needs_download(request_for(path)) for path in ("owls/adapter", adapters / "decoder")] == [
        True,
        False,
    ]
