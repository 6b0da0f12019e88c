from dataclasses import asdict

import pytest

from foveal import LLM
from tests.server.client import GREEDY, image, question
from tests.support.engines import greedy

COMPLETIONS, TEXT = "/v1/completions", "The river 🦉 and a bridge"


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    return LLM(tiny_smolvlm)


@pytest.fixture(scope="module")
def scored(llm):
    """The ids of TEXT, and the logprob of each."""
    [output] = llm.generate(TEXT, greedy(1, prompt_logprobs=0))
    ids = output.prompt_token_ids
    return ids, [row and row[i].logprob for i, row in zip(ids, output.prompt_logprobs, strict=True)]


def as_json(output):
    return [row and {str(i): asdict(entry) for i, entry in row.items()} for row in output.prompt_logprobs]


def test_chat_and_completions_give_the_offline_engines_logprobs(server, llm):
    body = question(image(), "What?", prompt_logprobs=2, n=2)
    expected = as_json(llm.chat(body["messages"], greedy(prompt_logprobs=2))[0])
    first, *rest = server.chunks(body)
    assert first["prompt_logprobs"] == server.ask(body)["prompt_logprobs"] == expected
    assert not any("prompt_logprobs" in chunk for chunk in rest)
    expected = as_json(llm.generate(TEXT, greedy(prompt_logprobs=1))[0])
    for echo in ({}, {"echo": True, "logprobs": 5}):
        (choice,) = server.ask({"prompt": TEXT, "prompt_logprobs": 1, **echo}, COMPLETIONS)["choices"]
        assert choice["prompt_logprobs"] == expected


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_has_logprobs(server, scored, max_tokens):
    ids, expected = scored
    body = {"prompt": TEXT, "echo": True, "logprobs": 2, "max_tokens": max_tokens, **GREEDY}
    (choice,) = server.ask(body, COMPLETIONS)["choices"]
    found = choice["logprobs"]
    assert (choice["finish_reason"], found["token_logprobs"][: len(ids)]) == ("length", expected)
    assert {len(column) for column in found.values()} == {len(ids) + max_tokens}
    assert found["top_logprobs"][0] is None
    assert {len(top) for top in found["top_logprobs"][1:]} <= {2, 3}
    last = len(ids) - 1
    assert TEXT[found["text_offset"][last] :] == found["tokens"][last]
    pieces = [chunk["choices"][0]["logprobs"] for chunk in server.chunks(body, COMPLETIONS)]
    assert {name: [x for piece in pieces for x in piece[name]] for name in found} == found


@pytest.mark.parametrize(("start", "length"), [(0, 0), (3, 2)])
def test_generate_scores_the_prompt_from_a_start(server, scored, start, length):
    ids, expected = scored
    body = {"text": TEXT, "return_logprob": True, "logprob_start_len": start, "top_logprobs_num": 2}
    body["sampling_params"] = {"max_new_tokens": length, **GREEDY}
    about = server.ask(body, "/generate")["meta_info"]
    logprobs = [None, *expected[start + 1 :]]
    assert about["input_token_logprobs"] == [[p, i, None] for p, i in zip(logprobs, ids[start:], strict=True)]
    assert [top and len(top) for top in about["input_top_logprobs"]] == [p and 2 for p in logprobs]
    assert len(about["output_token_logprobs"]) == length
