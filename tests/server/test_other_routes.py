import json
from unittest import mock

import pytest

from foveal.media import image as image_module
from tests.server.client import GREEDY, data_url, image, joined, picture, question, refusal, said, video
from tests.support.media_fixtures import counter_clip

COMPLETIONS, RESPONSES = "/v1/completions", "/v1/responses"


def test_completions_number_the_samples_of_each_prompt(server):
    body = {"prompt": ["The river", "A bridge"], "n": 2, "seed": 3, "max_tokens": 20, "ignore_eos": True}
    whole = server.ask(body, COMPLETIONS)
    *chunks, last = server.chunks({**body, "stream_options": {"include_usage": True}}, COMPLETIONS)
    alone = [
        c["text"] for p in body["prompt"] for c in server.ask({**body, "prompt": p}, COMPLETIONS)["choices"]
    ]
    assert [choice["text"] for choice in whole["choices"]] == alone == [joined(chunks, i) for i in range(4)]
    assert last["usage"] == whole["usage"]
    assert whole["usage"]["completion_tokens"] == 80


@pytest.mark.parametrize("as_ids", [False, True])
def test_completions_echo_their_prompt(server, as_ids):
    prompt = server.ask({"prompt": "The river"}, "/tokenize")["tokens"] if as_ids else "The river"
    plain = server.ask({"prompt": "The river", **GREEDY}, COMPLETIONS)["choices"][0]["text"]
    body = {"prompt": prompt, "echo": True, **GREEDY}
    assert server.ask(body, COMPLETIONS)["choices"][0]["text"] == "The river" + plain
    assert joined(server.chunks(body, COMPLETIONS)) == "The river" + plain


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completion_logprobs_keep_pieces_of_characters_apart(server):
    (choice,) = server.openai.completions.create(
        model="tiny", prompt="The", max_tokens=5, temperature=0, logprobs=20, extra_body={"ignore_eos": True}
    ).choices
    found = choice.logprobs
    assert [len(top) for top in found.top_logprobs] == [20] * 5
    assert [top[t] for t, top in zip(found.tokens, found.top_logprobs, strict=True)] == found.token_logprobs
    assert any(token.startswith("bytes:\\x") for top in found.top_logprobs for token in top)


def test_a_response_equals_the_chat_completion(server):
    clip = counter_clip(30)
    parts = [
        {"type": "input_image", "image_url": picture(), "detail": "low"},
        {"type": "input_video", "video_url": data_url(clip, "video/mp4")},
        {"type": "input_text", "text": "What is this?"},
    ]
    options = {"model": "tiny", "instructions": "Be brief.", "input": [{"role": "user", "content": parts}]}
    options |= {"max_output_tokens": 12, "temperature": 0, "top_logprobs": 2, "extra_body": GREEDY}
    messages = [
        {"role": "system", "content": "Be brief."},
        *said(image(detail="low"), video(clip), "What is this?"),
    ]
    chat = server.ask(question(messages=messages, max_tokens=12, logprobs=True, top_logprobs=2))
    server.forget()
    whole = server.openai.responses.create(**options)
    assert whole.output_text == chat["choices"][0]["message"]["content"]
    assert whole.output[0].content[0].to_dict()["logprobs"] == chat["choices"][0]["logprobs"]["content"]
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.usage.input_tokens, whole.media) == (chat["usage"]["prompt_tokens"], chat["media"])

    events = list(server.openai.responses.create(**options, stream=True))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[0].response.output, len(events[0].media)) == ("response.created", [], 2)
    assert events[-1].response.usage.input_tokens_details.cached_tokens > 0


def test_a_response_can_be_sent_back_as_input(server):
    wanted = {"format": {"type": "json_schema", "name": "x", "schema": {"enum": ["owl"]}, "strict": True}}
    with server.openai.responses.stream(model="tiny", input="Which bird?", text=wanted) as stream:
        first = stream.get_final_response()
    assert (first.status, json.loads(first.output_text)) == ("completed", "owl")
    turns = [{"role": "user", "content": "Which bird?"}, *first.output, {"role": "user", "content": "Why?"}]
    second = server.openai.responses.create(model="tiny", input=turns, max_output_tokens=1)
    turns[1] = {"role": "assistant", "content": '"owl"'}
    assert second.usage.input_tokens == server.ask({"messages": turns}, "/tokenize")["count"]


def test_tokenize_expands_media_without_decoding_it(server):
    messages = said(image(), video(counter_clip(30)), "What is <image>?")
    with mock.patch.object(image_module._FileImage, "decode", side_effect=AssertionError):
        counted = server.ask({"messages": messages, "return_token_strs": True}, "/tokenize")
    ran = server.ask(question(messages=messages, return_token_ids=True))
    assert counted["tokens"] == ran["prompt_token_ids"]
    assert (counted["count"], counted["max_model_len"]) == (ran["usage"]["prompt_tokens"], 1024)
    assert counted["token_strs"].count("<image>") == 16 * sum(len(seen["spans"]) for seen in ran["media"])
    assert ran["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_tokenize_counts_what_would_not_fit(server):
    assert server.ask({"messages": said(*[image()] * 12)}, "/tokenize")["count"] > 12 * 7 * 16 > 1024


def test_detokenize_undoes_tokenize(server):
    assert server.prompt_of({"prompt": "An owl 🦉<end_of_utterance>"}) == "An owl 🦉<end_of_utterance>"


def test_generate_equals_the_chat_completion(server):
    chat = server.ask(question(image(), "What?", logprobs=True, return_token_ids=True))
    text = "<|im_start|>User: <image>What?<end_of_utterance>\nAssistant:"
    body = {"text": text, "image_data": picture(), "sampling_params": {"max_new_tokens": 6, **GREEDY}}
    body |= {"rid": "mine", "return_logprob": True, "top_logprobs_num": 2}
    whole, chunks = server.ask(body, "/generate"), server.chunks(body, "/generate")
    (choice,), about = chat["choices"], whole["meta_info"]
    assert whole["text"] == chunks[-1]["text"] == choice["message"]["content"]
    assert all(whole["text"].startswith(chunk["text"]) for chunk in chunks)
    steps = zip(choice["logprobs"]["content"], choice["token_ids"], strict=True)
    assert about["output_token_logprobs"] == [[step["logprob"], token, None] for step, token in steps]
    assert (about["id"], about["finish_reason"]) == ("mine", {"type": "length", "length": 6})
    assert about["prompt_tokens"] == chat["usage"]["prompt_tokens"]


def test_generate_gives_each_prompt_of_a_batch_its_media_and_parameters(server):
    body = {"text": ["<image>A", "B", "<image><image>C"], "image_data": [picture(), None, [picture()] * 2]}
    body["sampling_params"] = [{"regex": "ab"}, {"json_schema": '{"const": 7}'}, {"ebnf": 'root ::= "c"'}]
    results = server.ask(body, "/generate")
    assert [(r["text"], len(r.get("media", ()))) for r in results] == [("ab", 1), ("7", 0), ("c", 2)]
    assert {chunk["index"]: chunk["text"] for chunk in server.chunks(body, "/generate")}[2] == "c"
    shared = server.ask({**body, "text": ["<image>A"] * 3, "image_data": picture()}, "/generate")
    assert [len(result["media"]) for result in shared] == [1, 1, 1]


def test_the_server_describes_itself(server):
    (card,) = server.openai.models.list().data
    assert (card.id, card.max_model_len, card.input_modalities) == ("tiny", 1024, ["text", "image", "video"])
    assert server.openai.models.retrieve("tiny") == card
    assert server.get("/version").json().keys() == {"version"}
    document = server.get("/openapi.json").json()
    for path, field in ((RESPONSES, "instructions"), ("/generate", "image_data"), (COMPLETIONS, "echo")):
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert field in document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
    for path in ("/docs", "/redoc", "/v1/models/other"):
        refusal(server.get(path), 404)
    refusal(server.get(COMPLETIONS), 405)
