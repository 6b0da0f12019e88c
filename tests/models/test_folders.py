"""A folder means what it means to transformers, and one that lacks a file is refused."""

import json
import shutil
from contextlib import contextmanager

import pytest
import transformers

from foveal import LLM, CheckpointError
from foveal.loader.checkpoint import Checkpoint
from foveal.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import PARTS_TEMPLATE, randomized, save_llama
from tests.support.engines import bits, greedy, noise, user
from tests.support.minicpmv import save_minicpmv
from tests.support.qwen import CONTROL_TOKENS, save_qwen_vl

MESSAGES = user(noise(84, 56), "What is <|image_pad|>?")
LATE = CONTROL_TOKENS[2:]  # the last to be added


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_qwen_vl(tmp_path_factory.mktemp("qwen"), "3")


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "checkpoint-8")


@contextmanager
def edited(file):
    content = json.loads(file.read_text()) if file.exists() else {}
    yield content
    file.write_text(json.dumps(content))


def answer(folder, **options):
    [output] = LLM(folder, **options).chat(MESSAGES, greedy())
    return output.prompt_token_ids, bits(output)


def without_late_tokens(folder):
    """Gives their entries, by id."""
    with edited(folder / "tokenizer_config.json") as settings:
        for field in ("added_tokens_decoder", "extra_special_tokens"):
            settings.pop(field, None)
    with edited(folder / "tokenizer.json") as core:
        core["added_tokens"], late = core["added_tokens"][: -len(LATE)], core["added_tokens"][-len(LATE) :]
    assert [entry["content"] for entry in late] == LATE
    return {entry.pop("id"): entry for entry in reversed(late)}


_LISTINGS = {
    "added_tokens_decoder": ("tokenizer_config.json", lambda late: {"added_tokens_decoder": late}),
    "extra_special_tokens": ("tokenizer_config.json", lambda _: {"extra_special_tokens": LATE}),
    "added_tokens": ("added_tokens.json", lambda late: {entry["content"]: i for i, entry in late.items()}),
    "special_tokens_map": ("special_tokens_map.json", lambda _: {"additional_special_tokens": LATE}),
}


@pytest.mark.parametrize("listing", _LISTINGS)
def test_added_tokens_come_from_any_file_that_lists_them(qwen, copy_of, listing):
    file, entries = _LISTINGS[listing]
    late = without_late_tokens(folder := copy_of(qwen))
    with edited(folder / file) as content:
        content |= entries(late)
    assert answer(folder) == answer(qwen)


def test_a_fine_tunes_own_tokens_equal_those_of_transformers(tiny_llama, copy_of, caplog):
    folder, text = copy_of(tiny_llama), "a <think> b<loc>c [PAD] <stale>"
    first = len(transformers.AutoTokenizer.from_pretrained(folder))
    with edited(folder / "tokenizer_config.json") as settings:
        settings["pad_token"] = "[PAD]"
        settings["added_tokens_decoder"] = {
            first: {"content": "<think>", "special": False, "lstrip": True},
            first + 5: {"content": "<loc>", "special": True},
        }
    (folder / "added_tokens.json").write_text(json.dumps({"<stale>": first}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<stale>"}))
    ours, theirs = Tokenizer(Checkpoint(str(folder))), transformers.AutoTokenizer.from_pretrained(folder)
    assert (ids := ours.encode(text)) == theirs.encode(text, add_special_tokens=False)
    assert ours.decode(ids, skip_control=True) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.named_tokens == theirs.special_tokens_map
    assert f"disagree on the id of <loc>. It gets {first + 1}" in caplog.text


def test_a_tokenizer_without_the_familys_tokens_is_refused(qwen, copy_of):
    without_late_tokens(folder := copy_of(qwen))
    with pytest.raises(CheckpointError, match=r"lacks <\|vision_start\|>.*tokenizer_config.json"):
        LLM(folder)


def test_one_file_wins_over_the_shards_that_it_was_saved_over(tiny_llama, tmp_path, caplog):
    def ask(folder):
        return bits(LLM(folder).generate("A river", greedy())[0])

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    randomized(model, seed=1).save_pretrained(save_llama(tmp_path, shard_size="40KB"), max_shard_size="40KB")
    assert ask(tmp_path) != ask(tiny_llama)
    shutil.copy(tiny_llama / "model.safetensors", tmp_path)
    assert ask(tmp_path) == ask(tiny_llama)
    assert "The shards are not read" in caplog.text
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert ask(tmp_path) == ask(tiny_llama)


@pytest.mark.parametrize("family", ["qwen", "tiny_smolvlm", "minicpmv"])
def test_missing_processor_settings_are_refused_or_taken_from_the_base_model(
    request, family, copy_of, tmp_path_factory
):
    if family == "minicpmv":
        save_minicpmv(base := tmp_path_factory.mktemp("base"))
    else:
        base = request.getfixturevalue(family)
    for file in (folder := copy_of(base)).glob("*processor_config.json"):
        file.unlink()
    with pytest.raises(CheckpointError, match=r"has no preprocessor_config.json.*base model.*tokenizer="):
        LLM(folder)
    assert answer(folder, tokenizer=str(base)) == answer(base)


def test_a_vocabulary_in_another_form_names_the_option(tiny_llama, copy_of):
    folder = copy_of(tiny_llama)
    transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"has no tokenizer.json.*tokenizer="):
        LLM(folder)


def test_a_template_needs_the_file_that_names_its_tokens(tiny_smolvlm, copy_of):
    (folder := copy_of(tiny_smolvlm)).joinpath("tokenizer_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"has no tokenizer_config.json"):
        LLM(folder)


def test_of_two_templates_the_processors_choice_is_taken(tiny_smolvlm, copy_of):
    with edited((folder := copy_of(tiny_smolvlm)) / "chat_template.json") as content:
        content["chat_template"] = "Older. " + PARTS_TEMPLATE
    expected = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(user("Hi"))
    assert LLM(folder).get_tokenizer().apply_chat_template(user("Hi"), tokenize=False) == expected


def test_without_a_generation_config_the_decoders_end_token_counts(tiny_smolvlm, copy_of):
    (folder := copy_of(tiny_smolvlm)).joinpath("generation_config.json").unlink()
    with edited(folder / "config.json") as config:
        config["text_config"]["eos_token_id"] = 7
    [output] = LLM(folder).generate("A river", greedy(ignore_eos=False, allowed_token_ids=[7]))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (1, "stop")


def test_an_adapter_in_the_models_place_is_pointed_out(tiny_llama, copy_of):
    (folder := copy_of(tiny_llama)).joinpath("adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"has no adapter_model\.safetensors"):
        LLM(folder)
    (folder / "config.json").unlink()
    with pytest.raises(CheckpointError, match="It is a LoRA adapter: load its base model"):
        LLM(folder)


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config.json", {"architectures": 3}),
        ("config.json", {"vision_config": [1]}),
        ("generation_config.json", {"eos_token_id": "x"}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"first": "<a>"}}),
        ("added_tokens.json", {"<a>": [1]}),
    ],
)
def test_a_field_of_the_wrong_kind_names_its_file(tiny_smolvlm, copy_of, file, fields):
    with edited((folder := copy_of(tiny_smolvlm)) / file) as content:
        content |= fields
    with pytest.raises(CheckpointError, match=f"{file}.* misstates a field"):
        LLM(folder)
