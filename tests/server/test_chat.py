import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from foveal import LLM, SamplingParams
from foveal.engine.aio import engine_loop
from tests.server.client import CHAT, GREEDY, image, joined, picture, question, said, video
from tests.support.media_fixtures import counter_clip


@pytest.fixture
def each_token_sent(monkeypatch):
    monkeypatch.setattr(engine_loop, "_SECONDS_PER_UPDATE", 0)


def test_the_answer_is_the_offline_one(server, tiny_smolvlm):
    messages = said(image(), video(counter_clip(30)), "What is this?")
    with LLM(tiny_smolvlm) as llm:
        (offline,) = llm.chat(messages, SamplingParams(max_tokens=8, logprobs=0, **GREEDY), use_tqdm=False)
    reply = server.ask(question(messages=messages, max_tokens=8, logprobs=True, return_token_ids=True))
    (choice,), (expected,) = reply["choices"], offline.outputs
    assert reply["prompt_token_ids"] == offline.prompt_token_ids
    assert (choice["token_ids"], choice["message"]["content"]) == (expected.token_ids, expected.text)
    assert sum(step["logprob"] for step in choice["logprobs"]["content"]) == expected.cumulative_logprob
    assert choice["finish_reason"] == "length"


def test_a_stream_adds_up_to_the_whole_reply(server):
    body = question(image(), n=3, temperature=1, seed=5, max_tokens=40, logprobs=True, top_logprobs=2)
    body |= {"return_token_ids": True, "stream_options": {"include_usage": True}}
    whole = server.ask(body)
    server.forget()
    *chunks, last = server.chunks(body)
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert len({choice["message"]["content"] for choice in whole["choices"]}) == 3
    for index, choice in enumerate(whole["choices"]):
        opening, *own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert opening["delta"]["role"] == "assistant"
        assert joined(chunks, index) == choice["message"]["content"]
        assert [token for c in own for token in c["token_ids"]] == choice["token_ids"]
        assert [step for c in own for step in c["logprobs"]["content"]] == choice["logprobs"]["content"]
        assert [c["finish_reason"] for c in own] == [None] * (len(own) - 1) + ["length"]
    assert [chunk.get("media") for chunk in chunks] == [whole["media"]] + [None] * (len(chunks) - 1)


def test_replies_fit_the_official_clients_types(server):
    options = {"model": "tiny", "messages": said(image()), "max_completion_tokens": 4, "temperature": 0}
    options |= {"logprobs": True, "top_logprobs": 3, "user": "me", "store": False, "metadata": {"a": "b"}}
    (choice,) = server.openai.chat.completions.create(**options).choices
    with server.openai.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        assert "".join(e.delta for e in stream if e.type == "content.delta") == choice.message.content
    first = choice.logprobs.content[0]
    assert (first.top_logprobs[0].bytes, first.top_logprobs[0].logprob) == (first.bytes, first.logprob)
    assert len(first.top_logprobs) == 3


def test_a_repeat_reports_what_came_from_the_cache(server):
    cold, warm = (server.ask(question(image(), "Describe it.")) for _ in range(2))
    salted = server.ask(question(image(), "Describe it.", cache_salt="another tenant"))
    (seen,) = cold["media"]
    assert (seen["source_size"], len(seen["boxes"]), seen["num_encoded_units"]) == ([96, 64], 7, 7)
    assert warm["media"][0]["cached"] == [True] * 7
    assert salted["media"] == cold["media"]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (cold, warm, salted)]
    assert cached == [0, (cold["usage"]["prompt_tokens"] - 1) // 16 * 16, 0]
    assert "media" not in server.ask(question())


def test_media_options_change_what_is_seen(server):
    clip = video(counter_clip(60))
    reply = server.ask(question(image(detail="low"), clip, media_io_kwargs={"video": {"num_frames": 3}}))
    assert [len(seen["spans"]) for seen in reply["media"]] == [1, 3]
    assert len(reply["media"][1]["frame_times"]) == 3


def test_a_uuid_reads_and_poisons_nothing(server):
    mine, theirs = ({**image(picture(seed)), "uuid": "same"} for seed in (1, 2))
    expected = server.ask(question(image(picture(2)), logprobs=True))["choices"]
    server.forget()
    assert server.ask(question(mine, logprobs=True))["choices"] != expected
    assert server.ask(question(theirs, logprobs=True))["choices"] == expected
    assert server.post(CHAT, json=question({"type": "image_url", "uuid": "same"})).status_code == 400


@pytest.mark.usefixtures("each_token_sent")
@pytest.mark.parametrize(("cut", "expected"), [(None, "a🦉中\u2028中"), (-1, "a🦉中\u2028\ufffd")])
def test_characters_split_over_tokens_arrive_whole(server, cut, expected):
    ids = server.service.llm.get_tokenizer().encode("a🦉中\u2028中", False)[:cut]
    body = question(max_tokens=50, ignore_eos=False)
    with server.scripted(ids):
        assert joined(server.chunks(body)) == server.text(body) == expected


@pytest.mark.usefixtures("each_token_sent")
def test_no_part_of_a_stop_string_is_sent(server):
    body = question(max_tokens=50, stop="END")
    with server.scripted("ENtry, the END."):
        chunks, (whole,) = server.chunks(body), server.ask(body)["choices"]
    assert joined(chunks) == whole["message"]["content"] == "ENtry, the "
    assert chunks[-1]["choices"][0]["stop_reason"] == whole["stop_reason"] == "END"


def test_a_response_format_is_enforced(server):
    schema = {"properties": {"owl": {"type": "boolean"}}, "required": ["owl"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "object", **schema}}}
    assert json.loads(server.text(question(response_format=wanted, max_tokens=40))).keys() == {"owl"}
    assert server.text(question(response_format={"type": "json_object"})).startswith("{")
    assert server.text(question(structured_outputs={"choice": ["yes", "no"]})) in ("yes", "no")


def test_a_loop_is_stopped_and_named(server):
    detection = {"min_pattern_size": 1, "max_pattern_size": 2, "min_count": 3}
    reply = server.ask(question(max_tokens=50, allowed_token_ids=[70], repetition_detection=detection))
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("repetition", 3)


def test_streams_side_by_side_equal_their_runs_alone(server):
    bodies = [question(image(picture(seed)), max_tokens=30) for seed in range(16)]
    with ThreadPoolExecutor(16) as pool:
        together = [joined(chunks) for chunks in pool.map(server.chunks, bodies)]
    server.forget()
    assert together == list(map(server.text, bodies))


def test_metrics_count_a_requests_work(server):
    names = ["prompt_tokens", "generation_tokens", "prefix_cache_hits", "mm_cache_queries", "mm_cache_hits"]
    names = [f"{name}_total" for name in names]
    names += [f"{n}_seconds_count" for n in ("time_to_first_token", "inter_token_latency", "media_decode")]
    before, encoding = list(map(server.metric, names)), server.metric("media_encode_seconds_sum")
    ended = server.metric("request_success_total", finished_reason="length", model_name="tiny")
    server.ask(question(image()))
    used = server.ask(question(image()))["usage"]
    cached = used["prompt_tokens_details"]["cached_tokens"]
    gained = [server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)]
    assert gained == [2 * used["prompt_tokens"], 12, cached, 14, 7, 2, 10, 2]
    assert server.metric("request_success_total", finished_reason="length") == ended + 2
    assert server.metric("media_encode_seconds_sum") > encoding


@pytest.mark.parametrize("older", [-1, 0, 9])
def test_max_completion_tokens_replaces_whatever_max_tokens_says(server, older):
    assert server.ask(question(max_tokens=older, max_completion_tokens=2))["usage"]["completion_tokens"] == 2
