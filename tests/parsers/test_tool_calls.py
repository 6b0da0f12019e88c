import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.parsers.hermes import CLOSE, OPEN, Hermes
from foveal.parsers.tool_calls import ToolCall, ToolCallParser

NAMES = ("look", "click")
BARE = '{"name": "look"}'
FRAGMENTS = [
    OPEN,
    CLOSE,
    OPEN + BARE + CLOSE,
    BARE,
    "<tool",
    "_call>",
    "</",
    "<",
    '"',
    "\\",
    "{",
    " ",
    "\n",
    "é",
]
noisy = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
arguments = st.dictionaries(
    noisy, st.recursive(noisy | st.integers() | st.none(), st.lists, max_leaves=3), max_size=2
)
calls = st.lists(st.tuples(st.sampled_from(NAMES), arguments), min_size=1, max_size=3)
cuts = st.lists(st.integers(0, 300))


def parsed(text, at=(), **options):
    parser, pieces = ToolCallParser(Hermes(None), dict.fromkeys(NAMES), **options), []
    for start, end in pairwise([0, *sorted(at), None]):
        pieces += parser.push(text[start:end], is_last=end is None)
    return [x for kind, run in groupby(pieces, type) for x in (["".join(run)] if kind is str else run)]


@given(noisy, cuts)
def test_the_result_does_not_depend_on_the_cuts(text, at):
    assert parsed(text, at) == parsed(text, range(len(text) + 1)) == parsed(text)


@given(calls, cuts)
def test_calls_survive_whatever_their_arguments_say(made, at):
    spelt = [f"\n{OPEN}\n{json.dumps({'name': name, 'arguments': values})}\n{CLOSE}" for name, values in made]
    text, *found = parsed("I will look." + "".join(spelt) + "\n", at)
    assert text == "I will look."
    assert [(call.name, json.loads(call.arguments)) for call in found] == made


@given(noisy, cuts)
def test_text_without_a_call_is_unchanged(text, at):
    text = text.replace("look", "other")
    assert "".join(parsed(text, at)) == text


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "look", "arguments": [1]}',
        '{"name": "look", "arguments": {"x": NaN}}',
        '{"name": "look", "parameters": {"x": 1}}',
        '{"name": "look", "arguments": {"x": "cut',
        '{"name": ["look"]}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_a_broken_call_stays_text(body):
    assert parsed(OPEN + body + CLOSE) == [OPEN + body + CLOSE]


def test_a_last_call_needs_no_closing_tag():
    assert parsed(OPEN + BARE) == [ToolCall("look", "{}")]


def test_text_and_calls_are_given_as_soon_as_they_are_certain():
    parser = ToolCallParser(Hermes(None), dict.fromkeys(NAMES))
    assert parser.push("a < b <tool") == ["a < b"]
    assert parser.push("_call>" + BARE + CLOSE) == [ToolCall("look", "{}")]


def test_later_calls_are_left_out_when_one_is_asked_for():
    assert parsed((OPEN + BARE + CLOSE) * 2, only_first=True) == [ToolCall("look", "{}")]
