"""Answers as models really write them: with calls in their thoughts, second thoughts, and slips in calls."""

import json
from itertools import groupby
from types import SimpleNamespace

import pytest

from foveal.models.gemma4 import FAMILIES
from foveal.models.gemma4.tool_calls import GemmaCalls
from foveal.models.qwen3_5.tool_calls import QwenXml
from foveal.parsers.answers import AnswerParser, Thought
from foveal.parsers.hermes import Hermes
from foveal.parsers.thoughts import THINK, Thoughts
from foveal.parsers.tool_calls import ToolCall, ToolCallParser

TYPES = {"path": "string", "text": "string", "count": "integer", "tags": "array", "size": "integer"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}, "required": ["size"]}
QWEN = QwenXml(None), Thoughts(THINK, 1, 2, None, None, None)
GEMMA = (
    GemmaCalls(SimpleNamespace(id_of=len)),
    Thoughts(FAMILIES["Gemma4ForCausalLM"].thoughts, 1, 2, None, None, None),
)
HERMES = Hermes(None), None


def parsed(model, text, prompt=(), *, is_cut=False, **options):
    """The same whole and by the character. A call is given as its arguments."""

    def pieces(chunks):
        parser = AnswerParser(ToolCallParser(model[0], {"save": SCHEMA}, **options), model[1], prompt)
        found = [piece for chunk in chunks for piece in parser.push(chunk)]
        found += parser.push("", is_last=True, is_cut=is_cut)
        assert parser.calls == sum(isinstance(piece, ToolCall) for piece in found)
        for kind, run in groupby(found, type):
            if kind is ToolCall:
                yield from (json.loads(call.arguments) for call in run)
            else:
                yield kind("".join(map("".join, run)))

    whole = list(pieces([text]))
    assert list(pieces(text)) == whole
    return whole


def xml(body):
    return f"<tool_call>\n<function=save>\n{body}\n</function>\n</tool_call>"


ONE, TWO = (xml(f"<parameter=size>\n{size}\n</parameter>") for size in (1, 2))
GEMMAS = "<|tool_call>call:save{size:1}<tool_call|>"
EMPTY = "<|channel>thought\n<channel|>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n\n{ONE}", [Thought("Hm."), {"size": 1}]),
        (f"Hm.\n{ONE}\n</think>\n\n", [Thought("Hm."), {"size": 1}]),
        (f"{ONE}\n{TWO}</think> ", [{"size": 1}, {"size": 2}]),
        (f"Hm. {ONE.removesuffix('</tool_call>')}", [Thought("Hm."), {"size": 1}]),
        (f"{ONE} No. {TWO}", [Thought(f"{ONE} No."), {"size": 2}]),
        (f"{ONE} Sent.", [Thought(f"{ONE} Sent."), {"size": 1}]),
        (f"Hm. {ONE}\n</think>\n\n{TWO}", [Thought(f"Hm. {ONE}"), {"size": 2}]),
        (f"{ONE} No need. </think>Four.", [Thought(f"{ONE} No need. "), "Four."]),
        ("A <tool_call> tag.</think>Four.", [Thought("A <tool_call> tag."), "Four."]),
        ("<think>\nHm.</think>\n<think></think>Say <think>.", [Thought("Hm."), "Say <think>."]),
    ],
)
def test_a_call_in_thoughts_counts_unless_an_answer_follows(text, expected):
    assert parsed(QWEN, text, [1]) == expected


def test_thoughts_that_were_cut_call_nothing_and_one_call_may_be_asked_for():
    assert parsed(QWEN, f"Hm. {ONE}", [1], is_cut=True) == [Thought(f"Hm. {ONE}")]
    assert parsed(QWEN, ONE + TWO, [1], only_first=True) == [{"size": 1}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<|channel>thought\nHm.\n<channel|>{EMPTY}Four.", [Thought("Hm."), "Four."]),
        (f"{EMPTY}{EMPTY}\nFour.", ["Four."]),
        ("<channel|>Four.", ["Four."]),
        ("<|channel>thought<channel|>Four.", ["Four."]),
        ("<|channel>thought\nA<channel|><|channel>thought\nB<channel|>", [Thought("A\nB")]),
        (f"So.{EMPTY}{GEMMAS}{EMPTY}", ["So.", {"size": 1}]),
        ("So.<|channel>thought\nHm.<channel|>Four.", ["So.", Thought("Hm."), "Four."]),
        (f"<|channel>thought\nHm.{GEMMAS}", [Thought("Hm."), {"size": 1}]),
        (f'<|tool_call>call:save{{text:<|"|>{EMPTY}<|"|>}}<tool_call|>', [{"text": EMPTY}]),
    ],
)
def test_gemmas_marks_never_reach_the_text(text, expected):
    assert parsed(GEMMA, text) == expected


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("<parameter=path>\na.txt\n<parameter=text>\nHi\n</parameter>", None),
        ("<parameter=path>\na.txt\n</paramter>\n<parameter=text>\nHi\n</parameter>", None),
        ("<parameter=path>a.txt</path><parameter=text>Hi</parameter>", None),
        ("<parameter=path>\na.txt\n<parameter=other>\nHi\n</parameter>", None),
        ("<parameter=path>\na.txt", None),
        ("<parameter=path=a.txt>\n</parameter>", None),
        ("<parameter=path>a</parameter><parameter=path>b</parameter>", None),
        ("<parameter=size>\n\n</parameter>", None),
        ("<parameter=size>\nmany\n</parameter>", None),
        ("<parameter=size>\n1,000\n</parameter>", None),
        ("<parameter=size>\nNaN\n</parameter>", None),
        ('<parameter=tags>\n["a", "b\n</parameter>', None),
        ("<parameter=count>\n\n</parameter>\n<parameter=text>\n\n</parameter>", {"text": ""}),
        ('<parameter="size">\n"7"\n</parameter>', {"size": 7}),
        ("<parameter=tags>\n['a', None]\n</parameter>", {"tags": ["a", None]}),
        ("<parameter=text>\nUse <parameter=x> tags\n</parameter>", {"text": "Use <parameter=x> tags"}),
    ],
)
def test_a_slip_in_qwens_call_gives_the_right_call_or_text(body, arguments):
    assert parsed(QWEN, xml(body)) == [arguments or xml(body)]


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"path": "a.txt"}', {"path": "a.txt"}),
        ('{path: "a, b: {c:1}", "tags": [{"d": 1}]}', {"path": "a, b: {c:1}", "tags": [{"d": 1}]}),
        ('{"path":<|"|>say "a", b:<|"|>}', {"path": 'say "a", b:'}),
        ("{'size': 1}", None),
        ('{size": 1}', None),
        ("{size:}", None),
        ("{size:1,size:2}", None),
    ],
)
def test_a_slip_in_gemmas_call_gives_the_right_call_or_text(body, arguments):
    text = f"<|tool_call>call:save{body}<tool_call|>"
    assert parsed(GEMMA, text) == [arguments or text]


@pytest.mark.parametrize("is_forced", [False, True])
def test_two_calls_in_one_object_stay_text(is_forced):
    text = '<tool_call>{"name": "save", "arguments": {"size": 1}, "arguments": {"size": 2}}</tool_call>'
    assert parsed(HERMES, text, only_calls=is_forced) == [text]
