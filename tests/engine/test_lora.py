import gc
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, FovealError, LoRARequest, RequestError
from foveal.layers.weights import Weights
from foveal.lora import store as lora_store
from tests.support.adapters import linear_names, save_adapter
from tests.support.checkpoints import save_llama
from tests.support.engines import bits, greedy, mean_kl, noise, recorded_logits, runner_of, user
from tests.support.minicpmv import prompt_of, save_minicpmv
from tests.support.qwen import save_qwen_vl
from tests.support.server import latched, wait_until

MESSAGES = user(noise(84, 56), "What is in this picture?")
TEXT_ONLY = greedy(allowed_token_ids=list(range(256)))  # transformers would take a pad for the prompt's
DECODER = r".*text_model.*\.(q_proj|v_proj|up_proj)"
Q = "base_model.model.model.text_model.layers.0.self_attn.q_proj"
NORM, HEAD = "base_model.model.model.text_model.norm.weight", "base_model.model.lm_head.weight"


def base_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def request_for(folder):
    return LoRARequest("adapter", 1, folder)


def run(llm, adapter):
    with recorded_logits() as rows:
        [output] = llm.chat(MESSAGES, TEXT_ONLY, lora_request=request_for(adapter))
    return output.prompt_token_ids + output.outputs[0].token_ids[:-1], torch.stack(rows)


def edited(source, folder, tensors, settings=None):
    saved = load_file(source / "adapter_model.safetensors") | tensors
    save_file({name: x for name, x in saved.items() if x is not None}, folder / "adapter_model.safetensors")
    config = json.loads((source / "adapter_config.json").read_text()) | (settings or {})
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def adapters(tiny_smolvlm, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, (name, targets) in enumerate(
        {"decoder": DECODER, "other": DECODER, "tower": ["fc1"], "all": "all-linear"}.items()
    ):
        save_adapter(base_model(tiny_smolvlm), root / name, targets, seed=seed)
    for name, targets, settings in [
        ("dora", "all-linear", {"use_dora": True}),
        ("connector", DECODER, {"modules_to_save": ["connector"]}),
        ("head", DECODER, {"modules_to_save": ["lm_head"]}),
        ("embeddings", DECODER, {"modules_to_save": ["embed_tokens"]}),
    ]:  # the last three have the factors of "decoder"
        save_adapter(base_model(tiny_smolvlm), root / name, targets, **settings)
    return root


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("2", marks=pytest.mark.slow), "2.5", "3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 7, r"^model\.vis.*": 2},
            "alpha_pattern": {"1.mlp.up_proj": 1},
        },
        {"use_dora": True},
        {"modules_to_save": ["connector", "merger", "pos_embed", "lm_head", "embed_tokens"]},
    ],
    ids=["plain", "rsLoRA with patterns", "DoRA", "modules_to_save"],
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


@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True, "modules_to_save": ["resampler", "embed_tokens"]}]
)
def test_minicpmv_equals_peft(tmp_path, settings):
    oracle = save_minicpmv(tmp_path)
    save_adapter(oracle, tmp_path / "adapter", r"(llm|vpm)\..*_proj|resampler\.kv_proj", **settings)
    llm = LLM(tmp_path, dtype="float32")
    ids, logits = run(llm, tmp_path / "adapter")
    torch.testing.assert_close(
        logits, oracle.logits(ids, prompt_of(llm, MESSAGES).spans)[-4:], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_adapters_and_the_base_model_share_a_batch(tiny_smolvlm, adapters, dtype):
    names = ("all", "head", None, "decoder", "dora", "embeddings", "other", "all", "connector", "tower")
    requests = [name and request_for(adapters / name) for name in names]
    llm = LLM(tiny_smolvlm, dtype=dtype, max_loras=1)
    mixed = llm.chat([MESSAGES] * len(names), greedy(), lora_request=requests)
    alone = [
        LLM(tiny_smolvlm, dtype=dtype).chat(MESSAGES, greedy(), lora_request=each)[0] for each in requests
    ]
    assert len({repr(bits(output)) for output in alone}) == len(set(names))
    for ours, expected in zip(mixed, alone, strict=True):
        assert ours.outputs[0].cumulative_logprob == pytest.approx(
            expected.outputs[0].cumulative_logprob, abs=1e-4
        )
        assert dtype == "float32" or bits(ours) == bits(expected)


@pytest.mark.parametrize("quantization", ["int8", "int4", "w8a8"])
def test_adapters_update_quantized_weights(tiny_smolvlm, adapters, quantization):
    requests = [name and request_for(adapters / name) for name in ("all", None, "head", "dora")]
    mixed = LLM(tiny_smolvlm, quantization=quantization).chat([MESSAGES] * 4, greedy(), lora_request=requests)
    eager = LLM(tiny_smolvlm, quantization=quantization, enforce_eager=True)
    alone = [bits(eager.chat(MESSAGES, greedy(), lora_request=each)[0]) for each in requests]
    assert len(set(map(repr, alone))) == 4
    assert [bits(output) for output in mixed] == alone


def test_caches_go_by_what_an_adapter_changes(tiny_smolvlm, adapters, tmp_path):
    llm = LLM(tiny_smolvlm)
    llm.chat(MESSAGES, greedy())

    def reuse(folder):
        [output] = llm.chat(MESSAGES, greedy(), lora_request=request_for(folder))
        return bool(output.num_cached_tokens), not output.media[0].num_encoded_units

    assert reuse(adapters / "decoder") == (False, True)
    assert reuse(adapters / "head") == reuse(adapters / "embeddings") == (False, True)
    assert reuse(adapters / "tower") == reuse(adapters / "connector") == (False, False)
    assert reuse(adapters / "dora") == (False, False)
    assert reuse(edited(adapters / "dora", tmp_path, {f"{Q}.lora_magnitude_vector": torch.ones(48)})) == (
        False,
        True,
    )
    assert reuse(shutil.copytree(adapters / "tower", tmp_path / "copy")) == (True, True)


def test_an_adapter_replaced_under_its_old_name_meets_nothing_stale(tiny_smolvlm, adapters, tmp_path):
    llm, request = LLM(tiny_smolvlm), request_for(tmp_path)
    for name in ("tower", "all", "decoder", "other"):
        shutil.copytree(adapters / name, tmp_path, dirs_exist_ok=True)
        expected = LLM(tiny_smolvlm).chat(MESSAGES, greedy(), lora_request=request_for(adapters / name))
        assert bits(llm.chat(MESSAGES, greedy(), lora_request=request)[0]) == bits(expected[0])


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}])
def test_hidden_states_and_prompt_logprobs_follow_the_adapter(tiny_smolvlm, tmp_path, settings):
    adapted = save_adapter(base_model(tiny_smolvlm), tmp_path, r"lm_head|.*text_model.*o_proj", **settings)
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


@pytest.mark.parametrize(
    ("targets", "settings"),
    [
        (["v_proj"], {"modules_to_save": ["lm_head"]}),
        (["v_proj"], {"modules_to_save": ["embed_tokens"]}),
        (["v_proj"], {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (["v_proj", "lm_head"], {"use_dora": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied embeddings
def test_tied_embeddings_part_or_stay_tied_as_in_peft(tmp_path, targets, settings):
    folder = save_llama(tmp_path / "model", tie_word_embeddings=True)
    save_adapter(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path, targets, **settings)
    adapted = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path
    )
    with recorded_logits() as rows:
        [output] = LLM(folder, dtype="float32").generate(
            "A river", greedy(1), lora_request=request_for(tmp_path)
        )
    expected = adapted(input_ids=torch.tensor([output.prompt_token_ids])).logits[0, -1]
    torch.testing.assert_close(rows[0], expected, atol=1e-4, rtol=0)


def test_a_saved_connector_shares_all_other_matrices_and_goes_with_its_adapter(tiny_smolvlm, adapters):
    llm = LLM(tiny_smolvlm, max_loras=1)
    runner = runner_of(llm)
    with mock.patch.object(Weights, "stored", autospec=True, side_effect=Weights.stored) as read:
        llm.chat(MESSAGES, greedy(), lora_request=request_for(adapters / "connector"))
    matrices = [name for _, name, *shape in (call.args for call in read.call_args_list) if shape[1:]]
    assert matrices == ["position_embedding.weight", "connector.modality_projection.proj.weight"]
    made = weakref.ref(
        runner._models.of(llm._engine.adapters.get(request_for(adapters / "connector"))).encode
    )
    llm.chat(user("Hello"), greedy(), lora_request=request_for(adapters / "decoder"))
    gc.collect()
    assert made() is None


def test_base_weights_that_changed_on_disk_are_not_mixed_in(tiny_smolvlm, adapters, tmp_path):
    llm = LLM(shutil.copytree(tiny_smolvlm, tmp_path, dirs_exist_ok=True))
    connector = llm._engine.adapters.get(request_for(adapters / "connector"))
    (tmp_path / "model.safetensors").unlink()
    save_file(load_file(tiny_smolvlm / "model.safetensors"), tmp_path / "model.safetensors")
    for adapter in (request_for(adapters / "dora"), connector):
        with pytest.raises(FovealError, match="have changed on disk"):
            llm.chat(MESSAGES, greedy(), lora_request=adapter)
    assert llm.chat(MESSAGES, greedy(), lora_request=request_for(adapters / "decoder"))


def test_an_adapter_that_was_trained_beneath_the_language_head(tiny_llama, tmp_path):
    adapted = save_adapter(transformers.AutoModel.from_pretrained(tiny_llama), tmp_path, ["v_proj"])
    [output] = LLM(tiny_llama, dtype="float32").embed("A river", lora_request=request_for(tmp_path))
    last = adapted(input_ids=torch.tensor([output.prompt_token_ids])).last_hidden_state[0, -1]
    assert output.outputs.embedding == pytest.approx((last / last.norm()).tolist(), abs=1e-5)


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
        ({}, {"use_dora": True}, {}, "has only lora_A and lora_B, with use_dora=True"),
        (
            {NORM: torch.ones(48)},
            {"modules_to_save": ["norm"]},
            {},
            r"cannot be applied: .*norm\.weight. Merge",
        ),
        ({HEAD: torch.ones(999, 48)}, {"modules_to_save": ["lm_head"]}, {}, r"is \[999, 48\].* Merge"),
        ({}, {"modules_to_save": 3}, {}, "misstates modules_to_save"),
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
    edited(adapters / "all", tmp_path, tensors, settings)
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
