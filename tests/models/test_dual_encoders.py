"""SigLIP, SigLIP 2 and CLIP, from their pixels and tokens to the routes."""

import json
import shutil

import PIL.Image
import pytest
import torch
import transformers

from foveal import LLM, ConfigError, MediaError, PoolingParams, RequestError
from tests.server.client import data_url, refusal, served
from tests.support.dual_encoders import POSITIONS, as_prompts, reference_vectors, save_dual_encoder, vectors
from tests.support.engines import noise, user
from tests.support.media_fixtures import image_bytes
from tests.support.shared import shared_file
from tests.support.threads import threads

PICTURES = [noise(*size, seed=seed) for seed, size in enumerate([(96, 64), (33, 71), (32, 32), (9, 5)])]
TEXTS = ["a river", "", "The picture shows a river, a bridge and a market.", "橋"]
PROMPTS = as_prompts(PICTURES, TEXTS)


@pytest.fixture(scope="module", params=["siglip", "siglip2", "clip"])
def folder(request, tmp_path_factory):
    return save_dual_encoder(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def llm(tiny_siglip):
    return LLM(tiny_siglip)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("auto", 2e-3)])
def test_vectors_are_those_of_transformers(folder, dtype, tolerance, caplog):
    expected = reference_vectors(folder, PICTURES, TEXTS)
    torch.testing.assert_close(vectors(LLM(folder, dtype=dtype), PROMPTS), expected, atol=tolerance, rtol=0)
    assert not [record for record in caplog.records if record.name.startswith("foveal")]


def test_no_batch_cache_or_thread_count_changes_a_bit(folder):
    llm = LLM(folder)
    with threads(1):
        alone = torch.cat([vectors(llm, [prompt]) for prompt in PROMPTS])
    assert torch.equal(vectors(llm, PROMPTS), alone)
    llm.reset_mm_cache()
    order = [4, 0, 7, 1, 6, 6, 2, 5, 3, 0]
    with threads(3):
        assert torch.equal(vectors(llm, [PROMPTS[index] for index in order]), alone[order])
    cramped = LLM(folder, max_num_batched_tokens=3, max_num_seqs=2)
    assert torch.equal(vectors(cramped, PROMPTS), alone)


def test_naflex_takes_a_number_of_patches(tmp_path):
    folder, options = save_dual_encoder(tmp_path, "siglip2"), {"max_num_patches": 9}
    ours = vectors(LLM(folder, dtype="float32"), PROMPTS, mm_processor_kwargs=options)
    torch.testing.assert_close(ours, reference_vectors(folder, PICTURES, TEXTS, **options), atol=1e-5, rtol=0)


def test_clip_resizes_only_the_middle_of_a_long_strip(tmp_path):
    llm, strip = LLM(save_dual_encoder(tmp_path, "clip")), noise(60000, 2)
    whole, middle = vectors(llm, as_prompts([strip, strip.crop((29968, 0, 30032, 2))]))
    assert torch.equal(whole, middle)


def test_a_config_may_name_only_its_type_and_ask_for_lower_case(tiny_siglip, llm, tmp_path):
    folder = shutil.copytree(tiny_siglip, tmp_path / "model")
    for name, fields in [("config", {"architectures": None}), ("tokenizer_config", {"do_lower_case": True})]:
        file = folder / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    assert torch.equal(vectors(LLM(folder), ["A River"]), vectors(llm, ["a river"]))
    assert not torch.equal(vectors(llm, ["A River"]), vectors(llm, ["a river"]))


def test_every_form_of_a_prompt_gives_one_vector(llm):
    ids = llm.embed("a river")[0].prompt_token_ids
    texts = ["a river", user("a river"), {"prompt_token_ids": ids}, {"prompt": "a river", "cache_salt": "a"}]
    data = {"multi_modal_data": {"image": PICTURES[0]}}
    pictures = [data, user(PICTURES[0]), {"prompt": "", **data}, {"prompt": "<image>", **data}]
    assert [len(vectors(llm, forms).unique(dim=0)) for forms in (texts, pictures)] == [1, 1]
    [raw] = llm.encode("a river", PoolingParams(use_activation=False))
    torch.testing.assert_close(raw.outputs.data / raw.outputs.data.norm(), vectors(llm, ["a river"])[0])


def test_text_cannot_spell_a_marker_or_an_end(llm):
    [result] = llm.embed("<image><eos>")
    assert result.prompt_token_ids.count(result.prompt_token_ids[-1]) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.embed(user(PICTURES[0], "a river")), "one picture or one text"),
        (lambda llm: llm.embed(user(*PICTURES[:2])), "one picture or one text"),
        (lambda llm: llm.embed([*user("a"), *user("b")]), "send one message"),
        (lambda llm: llm.embed("z" * POSITIONS), f"context length is {POSITIONS}"),
        (lambda llm: llm.generate("a"), "cannot generate: it has no decoder"),
        (lambda llm: llm.encode("a", pooling_task="token_embed"), "only task is embed"),
        (lambda llm: llm.score("a", "b", instruction="c"), "instruction is for a reranker"),
    ],
)
def test_what_needs_a_decoder_is_refused(llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(llm)
    assert len(llm.embed("z" * (POSITIONS - 1))[0].prompt_token_ids) == POSITIONS


@pytest.mark.parametrize(
    "options", [{"tensor_parallel_size": 2}, {"pooler_config": {"pooling_type": "MEAN"}}]
)
def test_options_that_need_a_decoder_are_refused(tiny_siglip, options):
    with pytest.raises(ConfigError, match="has no decoder"):
        LLM(tiny_siglip, **options)


def test_a_damaged_document_fails_only_its_own_score(llm):
    damaged = image_bytes(PICTURES[0])[:-4000]
    with pytest.raises(MediaError) as caught:
        llm.score("a river", [{"image": damaged}, "a bridge"])
    error, result = caught.value.results
    assert error is caught.value
    assert result.outputs.score == llm.score("a river", "a bridge")[0].outputs.score


def test_the_routes_give_what_the_library_does(tiny_siglip, llm):
    url = data_url(image_bytes(PICTURES[0]))
    picture, query, text = expected = vectors(llm, as_prompts(PICTURES[:1], ["a river", "a bridge"]))
    cosines = [float(query @ picture), float(query @ text)]
    scores = [each.outputs.score for each in llm.score("a river", [{"image": PICTURES[0]}, "a bridge"])]
    assert scores == pytest.approx(cosines, abs=1e-6)
    with served(tiny_siglip) as server:
        reply = server.ask({"input": [{"image": url}, "a river", {"text": "a bridge"}]}, "/v1/embeddings")
        assert torch.equal(torch.tensor([entry["embedding"] for entry in reply["data"]]), expected)
        reply = server.ask({"query": "a river", "documents": [{"image": url}, "a bridge"]}, "/v1/rerank")
        ranked = [(result["relevance_score"], result["index"]) for result in reply["results"]]
        assert ranked == sorted(zip(scores, range(2), strict=True), reverse=True)
        reply = server.ask({"queries": ["a river", "a"], "documents": ["a bridge", "a"]}, "/score")
        assert [entry["score"] for entry in reply["data"]] == pytest.approx([cosines[1], 1], abs=1e-6)
        reply = server.ask({"input": "z" * 99, "truncate_prompt_tokens": -1}, "/v1/embeddings")
        assert reply["data"][0]["embedding"] == pytest.approx(vectors(llm, ["z" * 23])[0].tolist(), abs=1e-7)
        too_long = server.post("/v1/rerank", json={"query": "z" * 99, "documents": ["a", "b"]})
        assert refusal(too_long)["param"] == "query"


@pytest.mark.slow
@pytest.mark.real_weights
def test_the_published_siglip_2_agrees_with_transformers():
    model = "google/siglip2-base-patch16-224"
    files = sorted(shared_file("media/photos").glob("*g"))[:6]
    pictures = [PIL.Image.open(file).convert("RGB") for file in files]
    texts = ["a dog on a beach", "Ein Zug im Schnee", "海辺を走る犬", "Кошка на окне", "قطة على النافذة", ""]
    with LLM(model) as llm:
        ours = vectors(llm, as_prompts(pictures, texts))
    expected = reference_vectors(model, pictures, texts, transformers.Siglip2Tokenizer)
    assert len(ours) == 12
    assert (ours * expected).sum(dim=1).min() >= 0.9999
