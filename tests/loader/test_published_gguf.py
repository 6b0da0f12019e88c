"""GGUF files and repositories with the habits of those who publish them. llama.cpp is the reference."""

import json
import shutil
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from foveal import LLM, CheckpointError, RequestError
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.gguf.files import gguf_files
from foveal.loader.gguf.header import Header
from foveal.loader.gguf.settings import GgufSettings, layouts_for
from foveal.models.registry import gguf_layouts
from tests.support.checkpoints import save_llama
from tests.support.engines import bits, greedy, noise, recorded_logits, user
from tests.support.families import save_family
from tests.support.gguf_files import LLAMA_3, Converted, with_verdict_tokens
from tests.support.qwen import save_qwen, save_qwen_vl
from tests.support.shared import shared_file

TEXT = "The river runs under the bridge, past 12 markets."
BOS = "tokenizer.ggml.bos_token_id"


@pytest.fixture(scope="module")
def qwen_vl(tmp_path_factory):
    return cache(lambda generation: save_qwen_vl(tmp_path_factory.mktemp("qwen"), generation))


def logits(model, *parts, **options):
    with recorded_logits() as rows:
        LLM(model, dtype="float32", max_model_len=1024, **options).chat(user(*parts, TEXT), greedy(1))
    return rows[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("borrows", [False, True])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_prompt_starts_with_the_files_token_once(tiny_llama, tmp_path, start, borrows):
    converted = Converted(tiny_llama)
    converted.fields["tokenizer.chat_template"] = start + "{{ messages[0].content }}"
    options = {"tokenizer": tiny_llama} if borrows else {}
    plain = LLM(converted.save(tmp_path / "plain"), **options).generate("Hi", greedy(1))[0].prompt_token_ids
    converted.fields["tokenizer.ggml.add_bos_token"] = True
    llm = LLM(converted.save(tmp_path / "started"), **options)
    outputs = [*llm.chat(user("Hi"), greedy(1)), *llm.generate(["Hi", "<|im_start|>Hi"], greedy(1))]
    assert [output.prompt_token_ids for output in outputs] == [[converted.fields[BOS], *plain]] * 3
    assert llm.get_tokenizer().encode("Hi", add_special_tokens=False) == plain


def test_gemma_starts_a_raw_prompt_though_its_first_files_and_its_original_do_not(tmp_path):
    converted = Converted(source := save_family(tmp_path / "source", "gemma-e"))
    converted.fields |= {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.add_bos_token": False}
    llm = LLM(converted.save(tmp_path), tokenizer=source, max_model_len=256)
    for [output] in (llm.generate("Hi", greedy(1)), llm.chat(user("Hi"), greedy(1))):
        ids = output.prompt_token_ids
        assert (ids[0], ids.count(ids[0])) == (converted.fields[BOS], 1)


def test_a_sentencepiece_vocabulary_joins_pieces_by_their_scores(tiny_llama, tmp_path):
    converted = Converted(tiny_llama)
    scores = {
        "<s>": 0,
        "<0xC3>": 0,
        "<0xA9>": 0,
        "▁": -9,
        "a": -9,
        "b": -9,
        "c": -9,
        "ab": -3,
        "bc": -2,
        "▁a": -4,
    }
    unused = [f"[{index}]" for index in range(len(converted.fields["tokenizer.ggml.tokens"]) - len(scores))]
    own = {
        "model": "llama",
        "tokens": [*scores, *unused],
        "scores": [*map(float, scores.values()), *[0.0] * len(unused)],
        "token_type": [3, 6, 6, *[1] * 7, *[5] * len(unused)],
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    converted.fields |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    tokenizer = LLM(converted.save(tmp_path)).get_tokenizer()
    ids = tokenizer.encode("abc é")
    assert [own["tokens"][index] for index in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids[1:]) == "abc é"


def test_llama_3s_positions_come_from_the_file_and_not_from_a_stub(tmp_path):
    source = save_llama(tmp_path / "source", rope_parameters=LLAMA_3)
    path = Converted(source).save(tmp_path / "gguf")
    assert_close(logits(path), expected := logits(source))
    (path.parent / "config.json").write_text('{"model_type": "llama"}')
    assert_close(logits(path), expected)
    assert_close(logits(path, tokenizer=save_llama(tmp_path / "unscaled")), expected)


@pytest.mark.parametrize(
    ("rope", "fields"),
    [
        ({"rope_type": "linear"}, {"scaling.factor": 4.0}),
        ({"rope_type": "linear"}, {"scale_linear": 4.0}),
        (
            {"rope_type": "yarn", "original_max_position_embeddings": 64, "beta_fast": 4.0},
            {"scaling.type": "yarn", "scaling.factor": 4.0}
            | {"scaling.original_context_length": 64, "scaling.yarn_beta_fast": 4.0},
        ),
    ],
)
def test_scaled_positions(tmp_path, rope, fields):
    source = save_llama(tmp_path / "source", rope_parameters={"rope_theta": 1e4, "factor": 4.0} | rope)
    converted = Converted(source)
    converted.fields |= {f"llama.rope.{key}": value for key, value in fields.items()}
    assert_close(logits(converted.save(tmp_path / "gguf")), logits(source))


def test_a_stub_gives_a_tower_no_settings(qwen_vl, tmp_path):
    path = Converted(source := qwen_vl("2.5")).save(shutil.copytree(source, tmp_path / "model"))
    (path.parent / "config.json").write_text('{"model_type": "qwen2_5_vl"}')
    with pytest.raises(CheckpointError, match="some of its tower's settings"):
        LLM(path)


def test_a_towers_own_settings_come_before_the_originals(qwen_vl, tmp_path):
    converted = Converted(source := qwen_vl("2.5"))
    converted.tower_fields |= {"clip.vision.n_wa_pattern": 1, "clip.vision.image_max_pixels": 12_000}
    changed, picture = {"vision_config": {"fullatt_block_indexes": [*range(8)]}}, noise(300, 200)
    expected = logits(source, picture, hf_overrides=changed, mm_processor_kwargs={"max_pixels": 12_000})
    assert_close(logits(converted.save(tmp_path), picture, tokenizer=source), expected)


def test_the_placeholder_in_the_first_qwen_towers_is_left_out(qwen_vl, tmp_path):
    converted = Converted(source := qwen_vl("2"))
    converted.tower["v.position_embd.weight"] = np.zeros((10, 10), np.float32), Type.F32
    assert_close(logits(converted.save(tmp_path), noise(), tokenizer=source), logits(source, noise()))


def test_a_matrix_and_each_expert_may_have_a_scale_of_their_own(tmp_path):
    converted = Converted(source := save_family(tmp_path / "source", "qwen3.5-moe"))
    for module in ("blk.0.ffn_down_exps", "blk.0.ffn_up_exps", "blk.0.attn_qkv"):
        data, kind = converted.tensors[f"{module}.weight"]
        scales = np.arange(2, 2 + (len(data) if data.ndim > 2 else 1), dtype=np.float32)
        converted.tensors[f"{module}.weight"] = data / scales.reshape(-1, *[1] * (data.ndim - 1)), kind
        converted.tensors |= {f"{module}.{end}": (scales, Type.F32) for end in ("scale", "input_scale")}
    assert_close(logits(converted.save(tmp_path), mmproj=""), logits(source))


def as_reranker(converted, architecture):
    """The converter keeps two rows of the head."""
    tokens, head = converted.fields["tokenizer.ggml.tokens"], converted.tensors.pop("output.weight", None)
    rows = (head or converted.tensors["token_embd.weight"])[0][[tokens.index("yes"), tokens.index("no")]]
    converted.tensors["cls.output.weight"] = rows, Type.F32
    own = {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]}
    converted.fields |= {f"{architecture}.{key}": value for key, value in own.items()}
    return converted


def test_a_converted_reranker_scores_as_its_original(qwen_vl, tmp_path, caplog):
    source = with_verdict_tokens(shutil.copytree(qwen_vl("3"), tmp_path / "source"))
    llm = LLM(as_reranker(Converted(source), "qwen3vl").save(tmp_path), tokenizer=source, dtype="float32")
    documents = [TEXT, {"image": noise()}]
    own, expected = (
        [output.outputs.score for output in each.score("Where?", documents)]
        for each in (llm, LLM(source, dtype="float32"))
    )
    assert own == pytest.approx(expected, abs=1e-5)
    assert not caplog.messages
    with pytest.raises(RequestError, match="cannot generate"):
        llm.generate("Hi")


def test_a_converted_text_reranker_is_asked_as_it_was_trained(tmp_path):
    source = with_verdict_tokens(save_qwen(tmp_path / "source", "3"))
    converted = as_reranker(Converted(source), "qwen3")
    del converted.fields["tokenizer.chat_template"]
    [output] = LLM(converted.save(tmp_path), dtype="float32").score("Where?", TEXT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    assert tokenizer.decode(output.prompt_token_ids).endswith(
        '"no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages '
        f"that answer the query\n<Query>: Where?\n<Document>: {TEXT}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    row = transformers.AutoModelForCausalLM.from_pretrained(source)(torch.tensor([output.prompt_token_ids]))
    verdict = row.logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0]
    assert output.outputs.score == pytest.approx(verdict.item(), abs=1e-5)


def test_an_embedder_pools_as_its_file_says(tiny_llama, tmp_path):
    converted = Converted(tiny_llama)
    converted.fields["llama.pooling_type"] = 1
    own, expected = LLM(converted.save(tmp_path)), LLM(tiny_llama, pooler_config={"pooling_type": "MEAN"})
    assert own.embed(TEXT)[0].outputs.embedding == expected.embed(TEXT)[0].outputs.embedding


def test_stop_tokens_are_known_by_their_spelling_and_suppressed_ones_stay_out(tiny_llama, tmp_path):
    converted = Converted(tiny_llama)
    end, converted.fields["tokenizer.ggml.eos_token_id"] = converted.fields["tokenizer.ggml.eos_token_id"], 9
    llm = LLM(converted.save(tmp_path / "plain"))
    assert llm._engine.info.eos_ids == {9, end}
    usual = llm.generate(TEXT, greedy())[0].outputs[0].token_ids
    converted.fields["tokenizer.ggml.suppress_tokens"] = list(usual)
    [output] = LLM(converted.save(tmp_path / "suppressing")).generate(TEXT, greedy())
    assert not {*usual} & {*output.outputs[0].token_ids}


def test_a_file_without_its_card_names_its_original(qwen_vl, tmp_path, monkeypatch, caplog):
    converted = Converted(source := qwen_vl("3"))
    converted.fields["general.base_model.0.repo_url"] = "https://huggingface.co/owls/original"
    hub = mock.Mock(return_value=mock.Mock(folder=source, files=frozenset()))
    monkeypatch.setattr("foveal.loader.checkpoint._on_hub", hub)
    assert_close(logits(converted.save(tmp_path), noise()), logits(source, noise()))
    assert "The small files of owls/original supply that" in caplog.text
    converted.fields["general.base_model.0.repo_url"] = "https://elsewhere.example/owls/original"
    with pytest.raises(CheckpointError, match="lacks the sizes that images take"):
        LLM(converted.save(tmp_path))
    hub.assert_called_once_with("owls/original", None)


@pytest.mark.parametrize(
    ("model", "tower", "in_headers", "is_its_own"),
    [
        ("SmolVLM2-256M-Video-Instruct-Q8_0", "mmproj-SmolVLM-256M-Instruct-f16", (), False),
        ("granite-docling-258M-Q8_0", "mmproj-F16", ("Granite Docling 258M", "SmolVLM 256M Instruct"), False),
        ("granite-docling-258M-Q8_0", "mmproj-F16", ("Merged", "Granite Docling 258M"), True),
        ("SmolVLM-256M-Instruct-tuned-Q8_0", "mmproj-SmolVLM-256M-f16", (), True),
        ("renamed", "mmproj-SmolVLM-256M-f16", ("SmolVLM 256M", "SmolVLM 256M"), True),
    ],
)
def test_a_lone_tower_must_not_be_named_for_another_model(
    tiny_smolvlm, tmp_path, model, tower, in_headers, is_its_own
):
    converted = Converted(tiny_smolvlm)
    for fields, name in zip((converted.fields, converted.tower_fields), in_headers, strict=False):
        fields["general.name"] = name
    path = converted.save(tmp_path, model)
    tower = (tmp_path / "mmproj-F16.gguf").rename(tmp_path / f"{tower}.gguf")
    named = bits(LLM(path, mmproj=tower).chat(user(noise()), greedy(1))[0])
    if is_its_own:
        assert bits(LLM(path).chat(user(noise()), greedy(1))[0]) == named
    else:
        with pytest.raises(CheckpointError, match=r"is named for another model than .*--mmproj"):
            LLM(path)


class Repository(Checkpoint):
    """It has only its list of files."""

    def __init__(self, files):
        self.name, self.commit, self.folder = "owls/tiny", "a" * 40, Path("/nowhere")
        self._hub = mock.Mock(files=frozenset(files))

    def file(self, name):
        return Path(name)


def chosen(files, wanted):
    found = gguf_files(Repository(files), wanted or None, None)
    return str(found.decoder[0]), bool(found.tower)


@pytest.mark.parametrize("draft", ["dflash-a", "eagle3-a", "dspark/dspark-a", "a-DSpark", "draft/a", "mtp-a"])
def test_a_draft_is_not_the_model(draft):
    files = [
        f"{name}.gguf" for name in (f"{draft}-Q8_0", f"{draft}-Q4_K_M", "z-Q8_0", "z-BF16", "mmproj-z-F16")
    ]
    assert [chosen(files, wanted) for wanted in (None, "Q8_0")] == [("z-Q8_0.gguf", True)] * 2
    with pytest.raises(CheckpointError, match=r"no GGUF file for 'Q4_K_M'\. Choose one of BF16, Q8_0"):
        chosen(files, "Q4_K_M")


def test_real_repositories_give_llama_cpps_choice():
    listings = json.loads(shared_file("faults/published/gguf_repo_listings.json").read_text())["repos"]
    passed_over = []
    for listing in listings.values():
        for wanted, theirs in listing["llama_cpp"].items():
            try:
                own = chosen(listing["files"], wanted)
            except CheckpointError:
                own = "", False
            if own != (theirs["model"], bool(theirs["mmproj"])):
                passed_over.append(theirs["model"])
    # llama.cpp itself takes a few drafts for models.
    assert len(passed_over) == 7
    assert all("draft" in name or name.startswith("MTP/") for name in passed_over)


def test_no_field_of_real_files_is_refused():
    for name, file in json.loads(shared_file("faults/published/gguf_fields.json").read_text()).items():
        tensors = {"token_embd.weight": mock.Mock(shape=(262144, 2048))}
        header = Header(name, file["fields"], tensors)
        text = GgufSettings(header, None, layouts_for(header, gguf_layouts())).config.text
        assert len(text["layer_types"]) == text["num_hidden_layers"] > 20
