import json
from itertools import islice

import pytest

from foveal import ConfigError, EngineError
from foveal.batch.answerer import Answerer
from foveal.engine.core import EngineCore
from tests.server.client import CHAT, data_url, image, question, said, served, video
from tests.support.batch import answers, lines_in, records, request, save_requests
from tests.support.media_fixtures import counter_clip

EMBEDDINGS = "/v1/embeddings"


def comparable(body):
    """Without what depends on the moment, or on what the caches held."""
    moving = {"id", "created", "prompt_tokens_details", "cached", "num_encoded_units", "num_cached_units"}
    return json.loads(json.dumps(body), object_hook=lambda o: {k: o[k] for k in o.keys() - moving})


def test_a_line_is_answered_as_its_route_answers_it(job, output, tmp_path, tiny_smolvlm):
    cases = [
        (CHAT, question(image(), "What?", logprobs=True, top_logprobs=2)),
        (CHAT, question(video(counter_clip(9)), "<image> 東京\u2028", model="tiny")),
        (CHAT, question(temperature=1, seed=3, n=2)),
        (EMBEDDINGS, {"input": ["one", "two"]}),
        (EMBEDDINGS, {"messages": said(image()), "encoding_format": "base64"}),
        (CHAT, question(image(data_url(b"no picture")))),
        (CHAT, question(image(tmp_path.joinpath("in.jsonl").as_uri()))),
        (CHAT, question(model="another")),
        (CHAT, question(max_completion_tokens=-1)),
        (CHAT, question(temprature=0)),
    ]
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(request(str(i), body, url) for i, (url, body) in enumerate(cases)))
    yielded = list(job(source))
    assert yielded == list(map(json.loads, output.read_text().splitlines()))
    assert [record["error"] is None for record in records(output)] == [True] * 5 + [False] * 5
    with served(tiny_smolvlm) as client:
        for record, (url, body) in zip(records(output), cases, strict=True):
            reply = client.post(url, json=body)
            assert record["response"]["status_code"] == reply.status_code
            assert comparable(record["response"]["body"]) == comparable(reply.json())
            assert record["error"] == reply.json().get("error")


def test_a_bad_line_is_reported_by_number_and_costs_nothing_else(job, output, tmp_path, caplog):
    lines = [
        (request("a"), "a", None),
        ('{"custom_id": "b", ', None, "Line 2 is not valid JSON"),
        ("[1]", None, "Line 3 must be a JSON object"),
        (request("a"), None, "Line 4 repeats the custom_id 'a' of line 1"),
        (request(5), None, "Line 5: custom_id"),
        ('{"custom_id": "c", "url": "/v1/embeddings"}', "c", "Line 6: body"),
        (request("d").replace("POST", "GET"), "d", "Line 7: method"),
        ('{"custom_id": "caf\udce9"}', None, "Line 8 is not valid UTF-8"),
        ("[" * 100_000, None, "Line 9 is not valid JSON"),
        (
            request("e", url="/v1/moderations"),
            "e",
            "Line 10: url must be /v1/chat/completions or /v1/embeddings",
        ),
        (request("f", question(stream=True)), "f", "stream is not supported"),
        (request("g", question(chat_template="x")), "g", "chat_template is not supported in a line"),
        (request("\ud800 \u2028 東京", question()), "\ud800 \u2028 東京", None),
    ]
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(line for line, _, _ in lines), errors="surrogateescape")
    list(job(source))
    for record, (_, custom_id, message) in zip(records(output), lines, strict=True):
        assert record["custom_id"] == custom_id
        assert record["error"]["message"].startswith(message) if message else record["error"] is None
    assert "Line 4 repeats" in caplog.text
    assert "11 of 13 rows failed" in caplog.text
    assert "東京" in output.read_text()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"\n\n", {}, "has no request"),
        (b'[\n {"custom_id": "a"}\n]', {}, "has no request"),
        (b"\xff\xd8\xff", {}, "give --prompt"),
        (request("a").encode(), {"max_tokens": 5}, "max_tokens needs a prompt"),
        (request("a").encode(), {"max_model_len": 10**6}, "exceeds the model's"),
    ],
)
def test_a_job_that_cannot_begin_leaves_nothing(job, tmp_path, content, options, message):
    (source := tmp_path / "in.jsonl").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        list(job(source, **options))
    assert list(tmp_path.iterdir()) == [source]


def test_rows_are_read_ahead_but_only_so_far(job, output, tmp_path, monkeypatch):
    submitted, submit = [], Answerer.submit
    monkeypatch.setattr(Answerer, "submit", lambda self, row: submitted.append(row) or submit(self, row))
    ahead = []
    for count, _ in enumerate(job(save_requests(tmp_path / "in.jsonl", 60), max_num_seqs=2), 1):
        assert lines_in(output) == count
        ahead.append(len(submitted) - count)
    assert max(ahead) == 2 + 16 - 1


def test_a_seeded_job_samples_the_same_however_it_is_interrupted(job, output, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(request(str(index), question(temperature=1)) for index in range(8)))
    list(job(source, tmp_path / "whole.jsonl", seed=1))
    list(islice(job(source, seed=1), 3))
    list(job(source, seed=1))
    assert answers(output) == answers(tmp_path / "whole.jsonl")
    assert len({text for _, text in answers(output)}) == 8


def test_a_broken_engine_stops_the_job_and_does_not_fail_every_row(job, output, tmp_path, monkeypatch):
    monkeypatch.setattr(EngineCore, "step", lambda *_, **__: 1 / 0)
    with pytest.raises(EngineError, match="steps failed"):
        list(job(save_requests(tmp_path / "in.jsonl", 200), max_num_seqs=1))
    assert lines_in(output) < 100


def test_an_input_that_is_edited_under_a_job_stops_it(job, tmp_path):
    running = job(source := save_requests(tmp_path / "in.jsonl", 40), max_num_seqs=1)
    next(running)
    save_requests(source, 41)
    with pytest.raises(ConfigError, match="changed while the job was reading it"):
        list(running)
