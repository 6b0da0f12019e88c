"""`truncate_prompt_tokens` and `add_special_tokens`"""

import shutil

import pytest
import tokenizers

from tests.server.client import CHAT, image, picture, question, refusal, said, served


@pytest.fixture(scope="module")
def bracketing(tiny_llama, tmp_path_factory):
    """Its tokenizer puts a token before a text, and one after it."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("bracketing") / "model")
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = [(token, core.token_to_id(token)) for token in ("<|im_start|>", "<|im_end|>")]
    core.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A <|im_end|>", None, added)
    core.save(str(folder / "tokenizer.json"))
    with served(folder) as client:
        yield client


def read(server, **fields):
    """What a completion's model reads."""
    reply = server.ask({"max_tokens": 1, "return_token_ids": True, **fields}, "/v1/completions")
    return server.ask({"tokens": reply["choices"][0]["prompt_token_ids"]}, "/detokenize")["prompt"]


def test_special_tokens_are_added_as_asked(bracketing):
    assert read(bracketing, prompt="1") == "<|im_start|>1<|im_end|>"
    assert read(bracketing, prompt="1", add_special_tokens=False) == "1"
    plain, added = (
        bracketing.prompt_of({"messages": said("1"), "add_special_tokens": a}) for a in (None, True)
    )
    assert added == f"<|im_start|>{plain}<|im_end|>"
    bare = bracketing.ask({"input": "1", "add_special_tokens": False}, "/v1/embeddings")
    assert bare["usage"]["prompt_tokens"] == 1


def test_an_answer_keeps_the_end_and_an_embedding_the_start_and_both_the_added_tokens(bracketing):
    cut = {"truncate_prompt_tokens": 4}
    assert read(bracketing, prompt="123456", **cut) == "<|im_start|>56<|im_end|>"
    assert read(bracketing, prompt="123456", truncation_side="right", **cut) == "<|im_start|>12<|im_end|>"
    assert read(bracketing, prompt="12", **cut) == "<|im_start|>12<|im_end|>"
    vectors = [
        bracketing.ask(body, "/v1/embeddings")["data"]
        for body in ({"input": "123456", **cut}, {"input": "12"})
    ]
    assert vectors[0] == vectors[1]


@pytest.mark.parametrize("side", ["left", "right"])
def test_no_cut_goes_through_an_item(server, side):
    def ids(*parts, **fields):
        return server.ask({"messages": said(*parts), **fields}, "/tokenize")["tokens"]

    small = image(detail="low")
    parts = ["12", small, small, "34"]
    whole, size = ids(*parts), len(ids(small)) - len(ids(""))
    first = whole.index(server.service.info.tokenizer.id_of("<fake_token_around_image>"))
    cuts = [
        at for at in range(len(whole) + 1) if at - first not in (*range(1, size), *range(size + 1, 2 * size))
    ]
    for keep in range(1, len(whole) + 2):
        expected = (
            whole[min(at for at in cuts if len(whole) - at <= keep) :]
            if side == "left"
            else whole[: max(at for at in cuts if at <= keep)]
        )
        assert ids(*parts, truncate_prompt_tokens=keep, truncation_side=side) == expected


def test_what_is_left_is_answered_as_if_sent_alone_and_a_dropped_item_is_reported(server):
    def ask(text, seeds, **fields):
        params = {"max_new_tokens": 4, "temperature": 0}
        body = {"text": text, "image_data": list(map(picture, seeds)), "sampling_params": params}
        return server.ask(body | fields, "/generate")

    alone = ask("7<image>8", [9])
    cut = ask(
        "<image>" * 10 + "7<image>8",
        [0] * 10 + [9],
        truncate_prompt_tokens=alone["meta_info"]["prompt_tokens"] + 50,
    )
    assert [item["dropped"] for item in cut["media"]] == [True] * 10 + [False]
    assert (cut["output_ids"], cut["media"][-1]["spans"]) == (alone["output_ids"], alone["media"][0]["spans"])


def test_minus_one_and_auto_leave_room_for_the_answer(server):
    long = "~" * 2000
    assert server.ask(question(long, truncate_prompt_tokens=-1))["usage"]["total_tokens"] == 1024
    body = {"input": long, "truncation": "auto", "max_output_tokens": 2}
    assert server.ask(body, "/v1/responses")["usage"]["input_tokens"] == 1022
    assert (
        server.ask({"input": long, "truncate_prompt_tokens": -1}, "/v1/embeddings")["usage"]["prompt_tokens"]
        == 1024
    )
    assert (
        "too long" in refusal(server.post(CHAT, json=question(long, truncate_prompt_tokens=1500)))["message"]
    )


def test_an_echo_is_of_what_was_read(server):
    body = {"prompt": "123456", "echo": True, "max_tokens": 0, "truncate_prompt_tokens": 2}
    assert server.ask(body, "/v1/completions")["choices"][0]["text"] == "56"
