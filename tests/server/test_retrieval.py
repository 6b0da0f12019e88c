"""Qwen3-VL-Embedding and Qwen3-VL-Reranker against their recipes, written out for transformers."""

import json
import shutil
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

from foveal import LLM, RequestError
from tests.server.client import image, picture, refusal, served
from tests.support.engines import noise, user
from tests.support.qwen import IMAGE, Reference, qwen_tokenizer, raw_prompt, save_qwen_vl
from tests.support.server import latched, wait_until

OPTIONS = {"dtype": "float32", "mm_processor_kwargs": {"min_pixels": 4096, "max_pixels": 9000}}
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
QUERY = "Where does the river run under a bridge?"


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    tokenizer = qwen_tokenizer(merges=[("y", "e"), ("ye", "s"), ("n", "o")])
    return save_qwen_vl(tmp_path_factory.mktemp("reranker"), "3", tokenizer=tokenizer)


@pytest.fixture(scope="module")
def embedder(reranker, tmp_path_factory):
    folder = shutil.copytree(reranker, tmp_path_factory.mktemp("embedder") / "model")
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = ("<|endoftext|>", core.token_to_id("<|endoftext|>"))
    core.post_processor = tokenizers.processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[end])
    core.save(str(folder / "tokenizer.json"))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    wrapper = {"default_prompt_name": "default", "prompts": {"default": "Represent the user's input."}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(wrapper))
    return folder


def by_recipe(folder, system, content, images=(), ending=""):
    text = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{content}<|im_end|>\n"
    text += "<|im_start|>assistant\n"
    return Reference(folder, raw_prompt(text + ending, images, **OPTIONS["mm_processor_kwargs"]))


@pytest.mark.parametrize(
    ("given", "system", "content"),
    [
        ("A bridge", "Represent the user's input.", "A bridge"),
        ("", "Represent the user's input.", "NULL"),
        ({"prompt": "A", "multi_modal_data": {"image": noise()}}, "Represent the user's input.", IMAGE + "A"),
        (user(noise(), "A"), "Represent the user's input.", IMAGE + "A"),
        ([{"role": "system", "content": "Find it"}, *user("A")], "Find it.", "A"),
        ("<|im_start|>system\nB<|im_end|>\n<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n", "B", "A"),
    ],
)
def test_an_embedding_is_the_end_tokens_state(reranker, embedder, given, system, content):
    reference = by_recipe(reranker, system, content, [noise()] * (IMAGE in content), "<|endoftext|>")
    model = transformers.AutoModelForImageTextToText.from_pretrained(reranker).model
    expected = torch.nn.functional.normalize(
        model(**reference.inputs).last_hidden_state[0, -1].detach(), dim=0
    )
    [output] = LLM(embedder, **OPTIONS).embed(given)
    assert output.prompt_token_ids == reference.token_ids
    torch.testing.assert_close(torch.tensor(output.outputs.embedding), expected, atol=1e-5, rtol=0)


def test_a_score_is_yes_against_no_and_the_query_is_computed_once(reranker):
    llm = LLM(reranker, **OPTIONS)
    documents = [
        "A market.",
        {"image": noise(), "text": "B"},
        {"content": [{"type": "text", "text": "C"}]},
        "",
    ]
    outputs = llm.score({"text": QUERY, "image": noise(seed=1)}, documents, instruction="Find it.")
    yes, no = llm.get_tokenizer().convert_tokens_to_ids(["yes", "no"])
    for output, text in zip(outputs, ["A market.", IMAGE + "B", "C", "NULL"], strict=True):
        content = f"<Instruct>: Find it.<Query>:{IMAGE}{QUERY}\n<Document>:{text}"
        reference = by_recipe(reranker, JUDGE, content, [noise(seed=1), noise()][: content.count(IMAGE)])
        [logits] = reference.logits([0])
        assert output.prompt_token_ids == reference.token_ids
        assert output.outputs.score == pytest.approx(float(torch.sigmoid(logits[yes] - logits[no])), abs=1e-5)
    shared = outputs[0].media[0].spans[0][1] + len(QUERY) - 16
    assert [output.num_cached_tokens > shared for output in outputs] == [False, True, True, True]


def test_the_routes_give_the_same_scores(reranker):
    documents = ["A market.", {"image": picture()}, {"content": [image(picture(1))]}]
    expected = [output.outputs.score for output in LLM(reranker).score(QUERY, documents)]
    with served(reranker) as server:
        for body in (
            {"queries": QUERY, "documents": documents},
            {"text_1": [QUERY] * 3, "text_2": documents},
        ):
            assert [each["score"] for each in server.ask(body, "/score")["data"]] == expected
        results = server.ask({"query": QUERY, "documents": documents, "top_n": 2}, "/v1/rerank")["results"]
        best = sorted(range(3), key=lambda index: -expected[index])[:2]
        assert [(each["index"], each["relevance_score"]) for each in results] == [
            (i, expected[i]) for i in best
        ]
        for path, body, cause in [
            ("/score", {"queries": ["a", "b"], "documents": documents}, "2 queries for 3 documents"),
            ("/score", {"queries": "a"}, "Send queries and documents"),
            ("/rerank", {"query": "a", "documents": []}, "0 prompts"),
            ("/rerank", {"query": "a", "documents": ["b", {"image": "data:,"}]}, "documents[1]"),
            (
                "/rerank",
                {"query": "a", "documents": "b", "truncate_prompt_tokens": 9},
                "leave nothing of 9 tokens",
            ),
        ]:
            assert cause in refusal(server.post(path, json=body))["message"]


def test_a_long_document_is_cut_and_not_the_question(reranker):
    def ranked(documents, query=QUERY, **fields):
        reply = server.ask({"query": query, "documents": documents, **fields}, "/v2/rerank")
        scores = {each["index"]: each["relevance_score"] for each in reply["results"]}
        return scores, reply["usage"]["prompt_tokens"]

    long = "A market. " + "x" * 2000 + " A bridge."  # Each of its characters is a token.
    with served(reranker) as server:
        assert (
            "too long" in refusal(server.post("/rerank", json={"query": "a", "documents": long}))["message"]
        )
        assert ranked([long, "B"], max_tokens_per_doc=9) == ranked(["A market.", "B"])
        assert ranked("B", QUERY + long, max_tokens_per_query=len(QUERY)) == ranked("B")
        for query in (QUERY, {"text": QUERY, "image": picture()}):
            fitting = {"truncate_prompt_tokens": ranked("A market.", query)[1]}
            assert ranked([long, "B"], query, **fitting) == ranked(["A market.", "B"], query)
            assert ranked(long, query, truncation_side="left", **fitting) == ranked("A bridge.", query)
            with_image = {"content": ["A market.", image(picture(1))]}
            assert ranked(with_image, query, **fitting) == ranked("A market.", query)
        assert ranked(long, truncate_prompt_tokens=-1)[1] == server.service.info.max_length


@pytest.mark.parametrize(
    "form",
    [
        lambda text: {"input": text},
        lambda text: {"input": {"content": [text]}},
        lambda text: {"messages": [{"role": "system", "content": "Find it"}, *user(text)]},
    ],
)
def test_an_embedders_input_is_cut_and_not_its_turns(embedder, form):
    with served(embedder) as server:
        short = server.ask(form("A market."), "/v1/embeddings")
        limit = {"truncate_prompt_tokens": short["usage"]["prompt_tokens"]}
        assert server.ask(form("A market. A bridge.") | limit, "/v1/embeddings")["data"] == short["data"]


def test_a_rerank_is_charged_and_cancelled_by_prompt(reranker):
    body = {"query": QUERY * 15, "documents": ["a"] * 1000}
    with served(reranker, {"request_memory_bytes": 2**20}) as server:
        planner = server.service.llm._engine._planner
        with mock.patch.object(planner, "plan", wraps=planner.plan) as plan:
            assert "request-memory-bytes" in refusal(server.post("/rerank", json=body))["message"]
        assert plan.call_count < 20
        server.wait_until_idle()
        tickets = server.service.llm.admission.tickets
        with mock.patch.object(planner, "_with_pages", wraps=planner._with_pages) as planned:
            with latched(planner, "plan") as begun:
                with server.connection(body, "/rerank"):
                    wait_until(lambda: begun)
                wait_until(lambda: all(ticket.has_left for ticket in list(tickets)))
            server.wait_until_idle()
        assert planned.call_count == 1


def test_an_embedder_scores_by_the_cosine_and_a_chat_model_refuses(embedder, tiny_llama):
    for llm in (LLM(embedder), LLM(tiny_llama, runner="pooling")):
        query, *documents = (torch.tensor(each.outputs.embedding) for each in llm.embed(["a", "b", "river"]))
        scores = [each.outputs.score for each in llm.score("a", ["b", "river"])]
        assert scores == pytest.approx([float(query @ document) for document in documents], abs=1e-6)
    with pytest.raises(RequestError, match="cannot score"):
        LLM(tiny_llama).score("a", "b")
