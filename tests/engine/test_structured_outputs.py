import json
import re
from unittest import mock

import jsonschema
import pytest

from foveal import LLM, RepetitionDetectionParams, RequestError, SamplingParams, StructuredOutputsParams
from foveal.engine.repetition import RepetitionDetector
from foveal.structured_outputs import compiler, matcher
from tests.support.engines import bits, greedy, ledger, noise, page_bytes, user
from tests.support.schemas import chained_schema

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "size": {"type": "integer", "minimum": 3, "maximum": 40},
        "tags": {"type": "array", "items": {"enum": ["é", "<image>"]}, "maxItems": 3},
    },
    "required": ["name", "size", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    return LLM(tiny_smolvlm)


def answers(llm, **structure):
    params = SamplingParams(
        n=6, seed=0, max_tokens=400, structured_outputs=StructuredOutputsParams(**structure)
    )
    [output] = llm.chat(user(noise(), "Describe"), params)
    assert {answer.finish_reason for answer in output.outputs} == {"stop"}
    return [answer.text for answer in output.outputs]


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["dict", "text"])
def test_random_weights_still_follow_a_schema(llm, schema):
    texts = answers(llm, json=schema)
    assert len(set(texts)) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_json_object(llm):
    close = llm.get_tokenizer().convert_tokens_to_ids("}")
    params = greedy(50, logit_bias={close: 100}, structured_outputs={"json_object": True})
    assert llm.generate("x", params)[0].outputs[0].text == "{}"


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[0-9]{2}-[a-c]{1,3}"}, r"[0-9]{2}-[a-c]{1,3}"),
        ({"choice": ["river", "a.b", '"中"', "<end_of_utterance>"]}, r'river|a\.b|"中"|<end_of_utterance>'),
        ({"choice": ["", "a", "ab"]}, "|a|ab"),
        ({"choice": [f"c{index}" for index in range(70_000)]}, r"c\d{1,5}"),
        ({"grammar": 'root ::= "x" ("a" | "b") "y"'}, "x[ab]y"),
        ({"grammar": 'start: "[" %json {"type": "boolean"} "]"'}, r"\[(true|false)\]"),
    ],
)
def test_other_forms(llm, structure, pattern):
    assert all(re.fullmatch(pattern, text) for text in answers(llm, **structure))


def test_a_constrained_request_is_the_same_in_a_batch_that_preempts(llm, tiny_smolvlm):
    params = SamplingParams(seed=3, max_tokens=70, logprobs=2, structured_outputs={"json": SCHEMA})
    tight = LLM(tiny_smolvlm, kv_cache_memory_bytes=6 * page_bytes(llm), max_model_len=80)
    *_, last = tight.generate(["a", "b", "c", "d"], [greedy(70), greedy(70), greedy(70), params])
    assert last.metrics.num_preemptions
    assert bits(last) == bits(llm.generate("d", params)[0])


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "at least 1"),
        ({"regex": "(a"}, "structured_outputs"),
        ({"json": "{"}, "structured_outputs.json"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"type": "array", "uniqueItems": True}, "strict": True}, "uniqueItems"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"grammar": "start: missing"}, "missing"),
        ({"regex": "a" * 2**21}, "exceeds the limit"),
        ({"json": chained_schema(10_000)}, "nested too deeply"),
        (
            {"grammar": "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(30_000))},
            "nested too deeply",
        ),
        ({"json": {"title": "x" * 5000, "type": "colour"}}, "colour"),
        ({"ebnf": "a"}, "ebnf is not supported. Send .* grammar"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_grammar_is_refused_before_anything_runs(llm, structure, message):
    with pytest.raises(RequestError, match=message):
        llm.generate("x", SamplingParams(structured_outputs=structure))
    assert ledger(llm) == (0, 0, 0)


def test_a_grammar_that_takes_too_long_to_compile_is_refused(llm, monkeypatch):
    monkeypatch.setattr(compiler, "TRIAL_SECONDS", 1)
    # Flat, and quadratic in its alternatives: it takes many times the limit.
    wide = "start: " + "|".join(f'"{index}"' for index in range(125_000))
    with pytest.raises(RequestError, match="more than 1 s to compile"):
        llm.generate("x", SamplingParams(structured_outputs={"grammar": wide}))


@pytest.mark.parametrize("max_tokens", [2, 9])
def test_a_grammar_that_fails_on_a_token_fails_its_request(llm, monkeypatch, max_tokens):
    monkeypatch.setattr(compiler, "_TRIED_ABOVE", 2**20)
    rules = [f"r{index}" for index in range(2500)]  # more than the parser takes at one place
    grammar = "\n".join(
        ["start: /[a-z]/ /[0-9]/ tail", "tail: " + "|".join(rules), *(f'{r}: "b" "{r}"' for r in rules)]
    )
    params = [greedy(max_tokens, n=2, structured_outputs={"grammar": grammar}), greedy()]
    with pytest.raises(RequestError, match=r"structured_outputs: .*items.*1 others finished"):
        llm.generate(["x", "y"], params)
    assert (ledger(llm), llm._engine._core.is_busy) == ((0, 0, 0), False)


@pytest.mark.parametrize(("min_tokens", "length"), [(0, 4), (9, 9)])
def test_a_loop_is_stopped_and_named(llm, min_tokens, length):
    detection = RepetitionDetectionParams(max_pattern_size=3, min_count=4)
    params = greedy(50, min_tokens=min_tokens, allowed_token_ids=[70], repetition_detection=detection)
    [answer] = llm.generate("x", params)[0].outputs
    assert (answer.token_ids, answer.finish_reason) == ([70] * length, "repetition")


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("xababab", True),
        ("ababa", False),
        ("abcabcabc", True),
        ("abcdabcdabcd", False),
        ("aaa", False),
        ("abxabab", False),
    ],
)
def test_only_whole_repeats_of_the_given_sizes_count(text, loops):
    detection = RepetitionDetectionParams(min_pattern_size=2, max_pattern_size=3, min_count=3)
    assert list(map(RepetitionDetector(detection).push, text.encode()))[-1] is loops


def test_a_request_keeps_its_grammar_however_many_come_after_it(llm, monkeypatch):
    params = [SamplingParams(structured_outputs={"choice": [f"n{i}"]}) for i in range(40)]
    monkeypatch.setattr(matcher, "converted", compiled := mock.Mock(wraps=matcher.converted))
    outputs = llm.generate(["Hi"] * 40, params)
    assert ([output.outputs[0].text for output in outputs], compiled.call_count) == (
        [f"n{i}" for i in range(40)],
        40,
    )
