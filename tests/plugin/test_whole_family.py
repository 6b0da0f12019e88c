"""A plug-in brings all that a family's folder can, and the engine, the server and `convert` use it."""

import json

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file
from torch.nn import functional

import foveal
from foveal import LLM, ConfigError
from tests.server.client import CHAT, image, question, refusal, served
from tests.support.checkpoints import PARTS_TEMPLATE, TEXT_CONFIG, randomized, tiny_tokenizer
from tests.support.engines import bits, greedy, noise, user
from tests.support.gguf_files import Converted, write

WIDTH = 32
TOWER = {  # each tensor's name in GGUF, and its shape
    "patches": ("v.patch_embd", (WIDTH, 48)),
    "blocks.0.norm1": ("v.blk.0.ln1", (WIDTH,)),
    "blocks.0.qkv": ("v.blk.0.attn_qkv", (3 * WIDTH, WIDTH)),
    "blocks.0.out": ("v.blk.0.attn_out", (WIDTH, WIDTH)),
    "blocks.0.norm2": ("v.blk.0.ln2", (WIDTH,)),
    "blocks.0.up": ("v.blk.0.ffn_up", (WIDTH, WIDTH)),
    "blocks.0.down": ("v.blk.0.ffn_down", (WIDTH, WIDTH)),
    "connector": ("mm.0", (TEXT_CONFIG["hidden_size"], WIDTH)),
}
TOWER_FIELDS = {
    "projector_type": "ibis",
    "projection_dim": TEXT_CONFIG["hidden_size"],
    "embedding_length": WIDTH,
    "block_count": 1,
    "attention.head_count": 2,
    "patch_size": 4,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
TOOLS = [{"type": "function", "function": {"name": "wade", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def tower():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) / 6 for name, (_, shape) in TOWER.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tower):
    """The checkpoint, with the same model as GGUF files in its folder "gguf"."""
    folder = tmp_path_factory.mktemp("ibis")
    controls = ["<|im_start|>", "<image>", "<end_of_utterance>"]
    tokenizer = tiny_tokenizer(controls, bos_token=controls[0], eos_token=controls[2])
    tokenizer.add_tokens(["<hm>", "</hm>"])
    tokenizer.chat_template = PARTS_TEMPLATE
    tokenizer.save_pretrained(folder)
    text = TEXT_CONFIG | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    randomized(transformers.LlamaForCausalLM(transformers.LlamaConfig(**text))).save_pretrained(folder)

    llama = Converted(folder)
    (folder / "gguf").mkdir()
    fields = {key.replace("llama.", "ibis."): value for key, value in llama.fields.items()}
    write(folder / "gguf/ibis-F32.gguf", "ibis", fields, llama.tensors)
    fields = {f"clip.vision.{key}": value for key, value in TOWER_FIELDS.items()}
    tensors = {f"{TOWER[name][0]}.weight": (tower[name].numpy(), GGMLQuantizationType.F32) for name in tower}
    write(folder / "gguf/mmproj-ibis-F32.gguf", "clip", fields, tensors)

    decoder = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(decoder | {f"tower.{name}.weight": tower[name] for name in tower}, folder / "model.safetensors")
    vision = {"hidden_size": WIDTH, "num_attention_heads": 2}
    config = {
        "architectures": ["IbisForConditionalGeneration"],
        "text_config": text,
        "vision_config": vision,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, dtype="float32") as llm:
        yield llm


@pytest.fixture(scope="module")
def server(folder):
    with served(folder, mm_processor_kwargs={"side": 3}) as server:
        yield server


def test_its_tower_matches_plain_pytorch(llm, tower):
    picture = noise(8, 8)
    pixels = torch.tensor(np.array(picture)) / 127.5 - 1
    x = pixels.view(2, 4, 2, 4, 3).permute(0, 2, 4, 1, 3).reshape(4, 48) @ tower["patches"].T
    qkv = functional.rms_norm(x, [WIDTH], tower["blocks.0.norm1"], 1e-6) @ tower["blocks.0.qkv"].T
    attended = functional.scaled_dot_product_attention(*qkv.view(4, 3, 2, 16).permute(1, 2, 0, 3))
    x = x + attended.transpose(0, 1).flatten(1) @ tower["blocks.0.out"].T
    inner = functional.rms_norm(x, [WIDTH], tower["blocks.0.norm2"], 1e-6) @ tower["blocks.0.up"].T
    x = x + functional.gelu(inner) @ tower["blocks.0.down"].T
    torch.testing.assert_close(llm.image_embeds(picture)["image_embeds"], x @ tower["connector"].T)


def test_its_gguf_files_give_the_same_answer(llm, folder):
    chat = user(noise(), "What is this?")
    with LLM(folder / "gguf/ibis-F32.gguf", dtype="float32") as converted:
        assert bits(converted.chat(chat, greedy())[0]) == bits(llm.chat(chat, greedy())[0])


def test_its_thoughts_and_calls_are_read(server):
    with server.scripted('<hm>It is shallow.</hm>Here.<call>wade {"steps": 3}</call>'):
        reply = server.ask(question(tools=TOOLS, max_tokens=99, ignore_eos=False))
    message = reply["choices"][0]["message"]
    assert message["reasoning"] == "It is shallow."
    assert message["content"] == "Here."
    assert message["tool_calls"][0]["function"] == {"name": "wade", "arguments": '{"steps": 3}'}


def test_its_calls_are_enforced(server):
    depth = {"type": "object", "properties": {"deep": {"const": True}}, "required": ["deep"]}
    tools = [{"type": "function", "function": {"name": "wade", "parameters": depth}}]
    banned = {str(server.service.info.thoughts.open): -100}
    asked = question(tools=tools, tool_choice="required", parallel_tool_calls=False, logit_bias=banned)
    reply = server.ask(asked | {"max_tokens": 200, "ignore_eos": False})
    [call] = reply["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "wade", "arguments": '{"deep": true}'}


def test_another_model_may_take_its_syntax_by_name(tiny_llama):
    with LLM(tiny_llama, tool_call_parser="ibis") as other:
        assert other._engine.info.tool_syntax.open == "<call>"
    with pytest.raises(ConfigError, match=r"tool_call_parser must be one of .*'hermes', 'ibis'.* not 'owl'"):
        LLM(tiny_llama, tool_call_parser="owl")


def test_its_costly_option_is_capped_by_a_server(server):
    server.ask(question(image(), mm_processor_kwargs={"side": 2}))
    error = refusal(server.post(CHAT, json=question(image(), mm_processor_kwargs={"side": 4})))
    assert "this server allows side up to 3" in error["message"]


def test_convert_and_the_page_ask_in_its_document_format(server, folder, tmp_path):
    assert server.get("/v1/models").json()["data"][0]["document_prompt"] == "Read it out."
    noise().save(tmp_path / "page.png")
    [document] = foveal.convert(tmp_path / "page.png", tmp_path / "out", model=folder, max_tokens=2)
    [state] = tmp_path.glob("out/.foveal/*.state")
    assert document.output.is_file()
    assert json.loads(state.read_text())["settings"]["prompt"] == "Read it out."


def test_it_embeds_and_scores_by_its_recipe(llm):
    tokenizer = llm.get_tokenizer()
    assert tokenizer.decode(llm.embed("a fish")[0].prompt_token_ids) == "Sum up: a fish"
    [scored] = llm.score("hunger", "a fish")
    assert "Does a fish answer hunger" in tokenizer.decode(scored.prompt_token_ids)
    yes, no = tokenizer.convert_tokens_to_ids(["y", "n"])
    prompt = {"prompt_token_ids": scored.prompt_token_ids}
    [output] = llm.generate(prompt, greedy(1, allowed_token_ids=[yes]))
    [other] = llm.generate(prompt, greedy(1, allowed_token_ids=[no]))
    margin = output.outputs[0].logprobs[0][yes].logprob - other.outputs[0].logprobs[0][no].logprob
    assert scored.outputs.score == pytest.approx(torch.tensor(margin).sigmoid().item(), abs=1e-4)
