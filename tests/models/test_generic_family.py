"""What a model gets from the engine when it runs with transformers' processor and tower, and its refusals."""

import json
import shutil
from functools import cache
from unittest import mock

import httpx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, LoRARequest, StructuredOutputsParams
from foveal.errors import CheckpointError, EngineError, MediaError, PromptTooLongError, RequestError
from foveal.media.image import _PillowImage
from foveal.models import registry
from foveal.models.decoders.by_type import DECODERS
from tests.server.client import image
from tests.support.adapters import save_adapter
from tests.support.architecture_checkpoints import save_architecture
from tests.support.architectures import PAD
from tests.support.drafts import accepted, drafts_from
from tests.support.engines import bits, greedy, mean_kl, noise, recorded_logits, user
from tests.support.quantized import by_layout
from tests.support.server import serving_here
from tests.support.shared import shared_file

QUESTION = user("Look.", noise(150, 90), "What is on the river?")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: save_architecture(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def folder(folder_of):
    """Its images have text among their rows."""
    return folder_of("mistral3")


@pytest.fixture(scope="module")
def shared_llm(folder):
    return LLM(folder, max_model_len=256)


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    return shared_llm


def logits_of(llm, **options):
    with recorded_logits(forced=[5, 6, 7, 8]) as rows:
        (output,) = llm.chat(QUESTION, greedy(), **options)
    return output.prompt_token_ids, torch.stack(rows)


def edited(folder, tmp_path, change):
    copy = shutil.copytree(folder, tmp_path / "copy")
    save_file(change(load_file(copy / "model.safetensors")), copy / "model.safetensors", {"format": "pt"})
    return copy


def test_batches_and_drafts_change_no_bit(llm):
    chats = [QUESTION, user("A river."), user(noise(40, 99, seed=3), noise(150, 90), "And these?")]
    alone = [llm.chat(chat, greedy(8))[0] for chat in chats]
    llm.reset_prefix_cache()
    with drafts_from(alone, right=2):
        together = llm.chat(chats, greedy(8))
    assert accepted(together)
    assert list(map(bits, together)) == list(map(bits, alone))


def test_an_image_is_one_unit_and_is_encoded_once(llm):
    first, second = (
        llm.chat(user(text, noise(150, 90, seed=9)), greedy())[0] for text in ("Look.", "Another.")
    )
    assert (first.media[0].cached, second.media[0].cached) == ((False,), (True,))
    ((start, end),), ((_, rows),) = first.media[0].spans, first.media[0].grids
    assert first.media[0].size == (96, 64)
    assert (rows, end - start) == (24, 27)  # four lines of six, with a break between each two


def test_embeddings_stand_for_the_image(llm):
    given = {"type": "image_embeds", "image_embeds": llm.image_embeds(noise(150, 90))}
    assert bits(llm.chat(user("Look.", given, "What is on the river?"), greedy())[0]) == bits(
        llm.chat(QUESTION, greedy())[0]
    )


def test_hidden_states_and_grammars(llm, folder):
    (states,) = llm.encode(
        {"prompt": f"{PAD}?", "multi_modal_data": {"image": noise()}}, pooling_task="token_embed"
    )
    inputs = transformers.AutoProcessor.from_pretrained(folder)(
        text=f"{PAD}?", images=noise(), return_tensors="pt"
    )
    expected = transformers.AutoModelForImageTextToText.from_pretrained(folder).model(**inputs)[0][0]
    assert torch.cosine_similarity(states.outputs.data, expected).min() > 0.9999
    params = greedy(8, ignore_eos=False, structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    assert llm.chat(QUESTION, params)[0].outputs[0].text in ("yes", "no")


def test_an_adapter_on_the_tower_and_the_decoder_equals_peft(llm, folder, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    adapted = save_adapter(model, tmp_path, "all-linear", modules_to_save=["multi_modal_projector.norm"])
    ids, logits = logits_of(llm, lora_request=LoRARequest("a", 1, str(tmp_path)))
    inputs = transformers.AutoProcessor.from_pretrained(folder)(
        text=PAD, images=noise(150, 90), return_tensors="pt"
    )
    inputs = {**inputs, "input_ids": torch.tensor([[*ids, 5, 6, 7]]), "attention_mask": None}
    expected = adapted(**inputs).logits[0, -4:]
    assert mean_kl(expected, logits) < 1e-4 < mean_kl(expected, logits_of(llm)[1])


def test_a_quantised_checkpoint_equals_its_weights_as_floats(folder, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}
    quantised, plain = (LLM(each, max_model_len=256) for each in by_layout(folder, tmp_path, settings))
    assert mean_kl(logits_of(plain)[1], logits_of(quantised)[1]) < 1e-4


def test_w8a8_reaches_the_tower(llm, folder):
    narrow = LLM(folder, max_model_len=256, quantization="w8a8")
    exact, rounded = (each.image_embeds(noise())["image_embeds"] for each in (llm, narrow))
    assert 1e-3 < (exact - rounded).norm() / exact.norm() < 0.1


def test_the_server_gives_the_offline_answer(llm, folder):
    messages = [{"role": "user", "content": [image(), {"type": "text", "text": "What is this?"}]}]
    body = {
        "messages": messages,
        "max_tokens": 4,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    with serving_here(folder, max_model_len=256) as (_, url):
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=60).json()
    assert reply["choices"][0]["token_ids"] == llm.chat(messages, greedy())[0].outputs[0].token_ids


def test_a_users_text_spells_no_control_token(llm):
    tokenizer = llm._engine.info.tokenizer
    (plain,), (typed,) = (
        llm.chat(user(text, noise()), greedy(1)) for text in ("", f"{PAD}<break><end><eos>")
    )
    controls = [[*filter(tokenizer.is_control, each.prompt_token_ids)] for each in (plain, typed)]
    assert controls[0] == controls[1]


def test_a_document_models_tasks_may_be_typed(folder_of):
    llm = LLM(folder_of("granite_docling"), max_model_len=256)
    (output,) = llm.chat(user(noise(), "<doclang><global-img>"), greedy(1))
    tokens = [llm._engine.info.tokenizer.token_of(each) for each in output.prompt_token_ids]
    assert (tokens.count("<doclang>"), tokens.count("<global-img>")) == (
        1,
        1,
    )  # the second is the image's own


@pytest.mark.slow
def test_tensor_ranks(folder_of):
    """LFM2's convolutions are divided among them, and the renames cross to the engine."""
    whole = LLM(folder_of("lfm2_vl"), max_model_len=512).chat(QUESTION, greedy())[0].outputs[0]
    with LLM(folder_of("lfm2_vl"), max_model_len=512, tensor_parallel_size=2) as llm:
        divided = llm.chat(QUESTION, greedy())[0].outputs[0]
    assert divided.token_ids == whole.token_ids
    assert divided.cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=0.02)


def test_a_prompt_that_is_too_long_is_refused_before_any_pixel_is_decoded(llm):
    with (
        mock.patch.object(_PillowImage, "decode", side_effect=AssertionError),
        pytest.raises(PromptTooLongError),
    ):
        llm.chat(user(*[noise(96, 96)] * 8), greedy())


@pytest.mark.parametrize("size", [(3, 50), (50, 3)])
def test_a_picture_of_any_shape_is_read_the_right_way_round(llm, size):
    width, height = llm.chat(user(noise(*size)), greedy(1))[0].media[0].size
    assert (width > height, width < height) == (size[0] > size[1], size[0] < size[1])


def test_a_picture_that_the_tower_fails_on_fails_alone(llm):
    """transformers' Mistral 3 cannot make an image of one token."""
    before = bits(llm.chat(QUESTION, greedy())[0])
    with pytest.raises(EngineError, match="Encoding media failed"):
        llm.chat(user(noise(1, 1)), greedy(1))
    assert bits(llm.chat(QUESTION, greedy())[0]) == before


def test_options_can_lower_the_cost_but_not_raise_it(llm, folder_of):
    (output,) = llm.chat(QUESTION, greedy(1), mm_processor_kwargs={"size": {"longest_edge": 48}})
    assert output.media[0].size == (48, 32)
    by_area = LLM(folder_of("paddleocr_vl"), max_model_len=256)
    (output,) = by_area.chat(QUESTION, greedy(1), mm_processor_kwargs={"max_pixels": 5000})
    assert output.media[0].size == (84, 28)
    for options, name in (
        ({"size": {"longest_edge": 97}}, "size.longest_edge"),
        ({"do_resize": False}, "do_resize"),
    ):
        with pytest.raises(RequestError, match=name):
            llm.chat(QUESTION, greedy(1), mm_processor_kwargs=options)


def test_video_and_a_mere_strip_are_refused(llm):
    with pytest.raises(RequestError, match="video"):
        llm.chat(user({"type": "video", "video": [noise()] * 2}), greedy(1))
    with pytest.raises(MediaError, match="aspect ratio"):
        llm.chat(user(noise(500, 2)), greedy(1))


def test_a_spare_or_a_missing_tensor_is_named(folder, tmp_path):
    with pytest.raises(CheckpointError, match=r"no place for the tensors vision_tower\.more"):
        LLM(edited(folder, tmp_path / "a", lambda tensors: tensors | {"vision_tower.more": torch.ones(2)}))
    with pytest.raises(CheckpointError, match=r"lacks the tensor .*ln_pre\.weight"):
        LLM(edited(folder, tmp_path / "b", lambda all_: {n: x for n, x in all_.items() if "ln_pre" not in n}))


def test_an_unknown_decoder_or_setting_is_named(folder):
    with pytest.raises(CheckpointError, match="decoder of the type olmo2, which is not supported"):
        LLM(folder, hf_overrides={"text_config": {"model_type": "olmo2"}})
    forgetful = {"ministral3": DECODERS["ministral3"]._replace(own_settings="")}
    with mock.patch.dict(DECODERS, forgetful), pytest.raises(CheckpointError, match="sliding_window=5"):
        LLM(folder, hf_overrides={"sliding_window": 5})


def test_a_mask_that_our_decoder_would_not_make_is_refused(folder_of):
    """Its image's tokens see each other beyond the window."""
    with pytest.raises(CheckpointError, match="attention_mask"):
        LLM(folder_of("gemma4_unified"), hf_overrides={"sliding_window": 8})


def test_no_remote_code_is_run(folder, tmp_path, caplog):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "own.py").write_text("raise SystemExit('remote code ran')")
    for file, auto in (("config.json", "AutoConfig"), ("processor_config.json", "AutoProcessor")):
        settings = json.loads((copy / file).read_text())
        (copy / file).write_text(json.dumps(settings | {"auto_map": {auto: "own.Own"}}))
    assert LLM(copy, max_model_len=256, trust_remote_code=True).chat(QUESTION, greedy())
    assert f"`foveal verify {copy}`" in caplog.text


def test_model_impl_chooses_the_way(folder, tiny_smolvlm, tiny_llama):
    own, generic = (LLM(tiny_smolvlm, model_impl=way, dtype="float32") for way in ("auto", "transformers"))
    (ids, logits), (other_ids, other_logits) = logits_of(own), logits_of(generic)
    assert other_ids == ids
    torch.testing.assert_close(other_logits, logits, atol=1e-4, rtol=0)
    assert len(generic.chat(QUESTION, greedy(1))[0].media[0].spans) == 1
    with pytest.raises(CheckpointError, match="Mistral3ForConditionalGeneration, which is not supported"):
        LLM(folder, model_impl="foveal")
    with pytest.raises(CheckpointError, match="no vision-language model of its type"):
        LLM(tiny_llama, model_impl="transformers")


def test_without_transformers_the_error_tells_how_to_get_it(folder):
    absent = mock.patch.object(registry, "find_spec", return_value=None)
    with absent, pytest.raises(CheckpointError, match=r"foveal\[transformers\]"):
        LLM(folder)


def test_a_class_that_is_published_under_another_type(folder_of):
    """As LightOnOCR is."""
    changes = {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
    llm = LLM(folder_of("lighton_ocr"), max_model_len=256, hf_overrides=changes)
    assert llm._engine.info.document_format.prompt == ""


def test_paddleocr_vl_as_it_is_published(folder_of, tmp_path):
    """Its config is flat, and its file has old names and tensors that nothing reads."""
    published = json.loads(shared_file("checkpoints/PaddleOCR-VL/config.json").read_text())
    spare = {"visual.vision_model.embeddings.packing_position_embedding.weight": torch.ones(2, 2)}
    copy = edited(folder_of("paddleocr_vl"), tmp_path, lambda tensors: tensors | spare)
    tiny = json.loads((copy / "config.json").read_text())
    flat = {name: value for name, value in (tiny | tiny["text_config"]).items() if name in published}
    flat |= {
        "model_type": "paddleocr_vl",
        "rope_scaling": published["rope_scaling"] | {"mrope_section": [2, 2, 2]},
    }
    flat |= {"rope_theta": 500.0, "vision_config": published["vision_config"] | tiny["vision_config"]}
    (copy / "config.json").write_text(json.dumps(published | flat))
    own, other = (logits_of(LLM(each, max_model_len=256))[1] for each in (folder_of("paddleocr_vl"), copy))
    assert torch.equal(own, other)
