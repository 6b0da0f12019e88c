"""Schemas as libraries write them, on a vocabulary of bytes."""

import json
import random
from pathlib import Path
from typing import Literal

import jsonschema
import llguidance
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import RequestError, StructuredOutputsParams
from foveal.structured_outputs import matcher

BYTES = llguidance.LLTokenizer("byte")
BIT, TEXT = {"enum": [0, 1]}, {"type": "string"}
# As pydantic 2.13 writes it.
DECIMAL = {"anyOf": [{"type": "number"}, {**TEXT, "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def compiled(schema, **options):
    return matcher._compile(lambda: BYTES, StructuredOutputsParams(json=schema, **options)._source())


def allows(schema, value, **options):
    place, data = compiled(schema, **options)._matcher, list(json.dumps(value).encode())
    return place.try_consume_tokens(data) == len(data) and place.is_accepting()


def random_answers(schema):
    """It writes a comma wherever it may, as a model that loops does. An answer that never ends fails."""
    start, rng = compiled(schema), random.Random(0)
    for _ in range(20):
        place, text = start.copy(), b""
        for _ in range(300):
            allowed = np.unpackbits(np.frombuffer(place.allowed(), np.uint8), bitorder="little")[:256]
            byte = ord(",") if allowed[ord(",")] else rng.choice(allowed.nonzero()[0].tolist() or [0])
            text += bytes([byte])
            if place.advance(byte):
                break
        yield json.loads(text)


BASE = {"$defs": {"base": having(a=BIT)}}
REF = {"$ref": "#/$defs/base"}
CLOSED = {
    "plain": (having(a=BIT, b=BIT), "ab"),
    "required only": ({**having(a=BIT), "required": ["a", "b"], "patternProperties": {"^b$": BIT}}, "ab"),
    "reference": ({**BASE, **REF, "description": "A base."}, "a"),
    "allOf": ({**BASE, "allOf": [REF, having(b=BIT)]}, "ab"),
    "extended reference": ({**BASE, **REF, **having(b=BIT)}, "ab"),
    "anyOf beside": ({**having(a=BIT), "anyOf": [having(b=BIT), having(b={"const": 2})]}, "ab"),
    "either required": ({**having(a=BIT, b=BIT), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "ab"),
    "unevaluated": ({"allOf": [having(a=BIT), having(b=BIT)], "unevaluatedProperties": False}, "ab"),
    "pattern of a required key": ({**having(a=BIT), "patternProperties": {"^a$": {"const": 1}}}, "a"),
    "pattern, closed": (
        {**having(a=BIT, b=BIT), "patternProperties": {"^[ab]$": BIT}, "additionalProperties": False},
        "ab",
    ),
}


@pytest.mark.parametrize(("schema", "keys"), CLOSED.values(), ids=CLOSED)
def test_only_the_listed_keys_are_generated(schema, keys):
    for answer in random_answers(schema):
        jsonschema.validate(answer, schema)
        assert answer.keys() <= set(keys)


def test_inner_objects_are_closed_too_and_keep_the_order_of_their_keys():
    schema = {**BASE, **having(z={"items": {"allOf": [REF, having(c=BIT, b=BIT)]}}, y=having(d=BIT))}
    item = {"a": 0, "c": 0, "b": 0}
    assert allows(schema, {"z": [item], "y": {"d": 0}})
    assert not allows(schema, {"z": [item | {"x": 0}], "y": {"d": 0}})
    assert not allows(schema, {"z": [item], "y": {"d": 0, "x": 0}})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "object"}, {"x": 0}),
        ({**having(a=BIT), "additionalProperties": True}, {"a": 0, "x": 0}),
        ({**having(a=BIT), "additionalProperties": BIT}, {"a": 0, "x": 0}),
        ({**having(a=BIT), "patternProperties": {"^a": BIT}}, {"a": 0, "ax": 0}),
        ({**having(a=BIT), "minProperties": 2}, {"a": 0, "x": 0}),
        ({**having(a=BIT), "required": ["a", "x"]}, {"a": 0, "x": 0}),
        ({**having(a=BIT), "dependentRequired": {"a": ["x"]}}, {"a": 0, "x": 0}),
        ({"allOf": [having(a=BIT), {"additionalProperties": BIT}]}, {"a": 0, "x": 0}),
        ({"allOf": [having(a=having(b=BIT)), having(a=having(c=BIT))]}, {"a": {"b": 0, "c": 0}}),
        (having(a={"anyOf": [BIT, {"$ref": "#"}]}), {"a": {"a": 0}}),
        (having(format=BIT, pattern=BIT, uniqueItems=BIT), {"format": 0, "pattern": 0, "uniqueItems": 0}),
        ({"const": {"not": 1.0, "properties": {"a": 0}}}, {"not": 1, "properties": {"a": 0}}),
    ],
)
def test_keys_that_the_schema_asks_for_stay_allowed(schema, value):
    assert allows(schema, value)


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


@pytest.mark.parametrize(
    ("inner", "keyword", "good", "bad"),
    [
        (DECIMAL, "pattern", "1.5", "one"),
        ({**TEXT, "pattern": r"(a)\1"}, "pattern", "aa", 0),
        (of(set[int]), "uniqueItems", [1, 2], ["a"]),
        (of(Path), "format", "a/b", 0),
        (of(bytes), "format", "ab", 0),
        (
            {"propertyNames": {"pattern": "^a"}, "additionalProperties": BIT},
            "propertyNames",
            {"a": 0},
            {"a": 2},
        ),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "the exclusiveness of oneOf", 1.5, "a"),
        ({"oneOf": [having(a=BIT), having(b=BIT)]}, "the exclusiveness of oneOf", {"b": 0}, {"c": 0}),
        ({"type": "number", "maximum": 1e308}, "maximum", 1, "a"),
    ],
)
def test_what_cannot_be_enforced_is_named_and_refused_only_if_strict(inner, keyword, good, bad, caplog):
    disjoint = {"oneOf": [TEXT, {"type": "integer"}]}
    schema = having(first=disjoint, order=having(price=inner), last=disjoint)
    assert [allows(schema, {"first": 0, "order": {"price": v}, "last": 0}) for v in (good, bad)] == [
        True,
        False,
    ]
    assert caplog.messages == [f"In a JSON schema, {keyword} of the property 'order.price' is not enforced."]
    with pytest.raises(RequestError, match=f"{keyword} of the property 'order.price' cannot be enforced"):
        compiled(schema, strict=True)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(pydantic.UUID4), "12345678-1234-4234-9234-123456789012", "12345678-1234-1234-9234-123456789012"),
        (of(dict[Literal["a", "b"], int]), {"b": 1}, {"c": 1}),
        ({"type": "object", "propertyNames": TEXT, "additionalProperties": BIT}, {"a": 1}, {"a": 2}),
        ({**TEXT, "maxLength": 2.0}, "ab", "abc"),
    ],
)
def test_other_spellings_are_enforced_in_full(schema, good, bad):
    assert (allows(schema, good, strict=True), allows(schema, bad, strict=True)) == (True, False)


@pytest.mark.parametrize("inner", [{"type": "owl"}, {"patternProperties": {"^a": BIT, "b$": BIT}}])
def test_a_refusal_names_the_property(inner):
    with pytest.raises(RequestError, match=r"the schema of the property 'order\.price' cannot be used"):
        compiled(having(first=BIT, order=having(price=inner)))


def test_a_dead_end_that_only_shows_later_is_told_in_words():
    patterned = {"type": "object", "patternProperties": {"^a$": BIT}, "additionalProperties": False}
    with pytest.raises(RequestError, match=r"allows no way on\.$"):
        list(random_answers({"allOf": [having(a=BIT), patterned]}))


def test_white_space_can_be_fixed():
    place = compiled(having(a=BIT, b=BIT), disable_any_whitespace=True)._matcher
    assert place.try_consume_tokens(list(b'{"a": 0,\n')) == 8


KEYWORDS = st.sampled_from(
    [
        *(
            "properties",
            "patternProperties",
            "additionalProperties",
            "propertyNames",
            "required",
            "items",
            "a",
        ),
        *("allOf", "anyOf", "oneOf", "$ref", "$defs", "type", "enum", "pattern", "format", "minProperties"),
    ]
)
LEAVES = st.sampled_from(
    [None, True, False, 1, 1.5, "a", "(", "object", "#", "#/$defs/a", "#/allOf/0", "\ud800"]
)
ANYTHING = st.recursive(LEAVES, lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYWORDS, v, max_size=4))


@settings(max_examples=200)
@given(st.dictionaries(KEYWORDS, ANYTHING, min_size=1, max_size=4))
def test_a_malformed_schema_compiles_or_is_refused(schema):
    try:
        refusal = compiled(schema).error()
    except RequestError as error:
        refusal = error
    assert refusal is None or (refusal.param, "\n" in str(refusal)) == ("structured_outputs", False)


def test_a_required_key_that_is_also_forbidden_is_refused():
    closed = {**having(a=BIT), "required": ["a", "b"], "additionalProperties": False}
    for schema in (closed, having(inner=closed)):
        with pytest.raises(RequestError, match=r"required property '(b|inner)' is unsatisfiable"):
            compiled(schema)
    by_pattern = {**closed, "patternProperties": {"^b": BIT}}
    assert (allows(by_pattern, {"a": 0, "b": 1}), allows(by_pattern, {"a": 0, "b": 2})) == (True, False)
