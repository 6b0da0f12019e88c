"""A page's text stays text, and stays readable."""

from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from foveal.parsers.elements import Span
from tests.support.elements import element, markdown_of, pages, table, text, written

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PARSER.validateLink = lambda _: True
ATTACKS = [
    "<img src=x onerror=alert(1)>",
    "![](http://example.org/pixel.png)",
    "<script>alert(1)</script>",
    "[here](javascript:alert(1))",
    "<javascript:alert(1)>",
    "[a]: http://example.org",
    "--> <!-- page 9 -->",
    "# a | b `c` *d* ~~e~~ &amp; \\<b>",
]


def inline_tokens(markdown):
    tokens = PARSER.parse(markdown)
    assert "html_block" not in [token.type for token in tokens]
    return [child for token in tokens for child in token.children or []]


@pytest.mark.parametrize("attack", ATTACKS)
def test_markup_in_any_element_is_shown_as_text(attack):
    kinds = ["text", "title", "heading", "list_item", "caption", "footnote"]
    for each in [*(element(kind, attack) for kind in kinds), table([[attack]])]:
        assert [(token.type, token.content) for token in inline_tokens(markdown_of(each))] == [
            ("text", attack)
        ]
        body = written(pages([each]), "html").partition("<!-- page 1 -->")[2]
        assert attack in unescape(body)
        assert "<" not in attack or attack not in body


@pytest.mark.parametrize("attack", ATTACKS[:5])
def test_markup_in_mathematics_is_inert_without_a_renderer_for_it(attack):
    elements = [
        element("formula", Span(attack, is_math=True)),
        element("formula", Span(f"\\text{{{attack}}} \\href{{javascript:x}}{{y}}", is_math=True)),
        text(["a", Span(attack, is_math=True)]),
        text(["a", Span(attack, script="super")]),
    ]
    assert {token.type for token in inline_tokens(markdown_of(*elements))} == {"text"}
    html = written(pages(elements), "html")
    assert [live for live in ("<img", "<script", " href=") if live in html] == []


@pytest.mark.parametrize(
    "line",
    [
        "Data Services (C&DS)",
        "10³ and 1½",
        "p<0.05 and a > b",
        "snake_case_name, 2 * 3 * 4",
        "from $5 to $10, see [1] and [2]!",
        "C:\\Users\\me, ~5 or ~6",
        "Name: ________ Date: ________",
        "-5 °C, #1",
    ],
)
def test_harmless_text_is_not_escaped(line):
    assert markdown_of(text(line)) == line


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (["G", Span("R", script="sub"), " and m", Span("2", script="super")], "G$_{R}$ and m$^{2}$"),
        (["if ", Span("a_i < b", is_math=True), " costs $5"], "if $a_i < b$ costs \\$5"),
        (
            ["within ", Span("ninety days ", is_struck=True), "thirty days"],
            "within ~~ninety days~~ thirty days",
        ),
        (["a", Span("(b)", is_struck=True), "c"], "a<del>(b)</del>c"),
        ([Span("Note: ", is_bold=True), "see ", Span("this", is_italic=True), "."], "**Note:** see *this*."),
        ([Span("F", is_bold=True), "irst"], "First"),
        (
            [Span("the [new] site", link="https://a.org/x (1)")],
            "[the \\[new\\] site](https://a.org/x%20%281%29)",
        ),
        (["Go!", Span("here", link="mailto:a@b.org")], "Go&#33;[here](mailto:a@b.org)"),
        ([Span("a ", link="javascript:alert(1)"), Span("b", link="file:///etc/passwd")], "a b"),
        ("Write to <ann@example.org>", "Write to \\<ann@example.org>"),
        ("2020. A year", "2020\\. A year"),
    ],
)
def test_styles(content, expected):
    assert markdown_of(text(content)) == expected


PIECES = [*"\\`*_~[]()!<>&#|$-+=:. \n1aé", "<b>", "&lt;", "](", "~~", "___", "http://a.b", "a@b.c", "1. "]
SPANS = st.builds(
    Span,
    st.lists(st.sampled_from(PIECES), max_size=6).map("".join),
    is_bold=st.booleans(),
    is_italic=st.booleans(),
    is_struck=st.booleans(),
    is_math=st.just(False),
    script=st.none(),
    link=st.sampled_from([None, None, "https://example.org"]),
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(SPANS, max_size=4), st.sampled_from(["text", "heading", "list_item", "table"]))
def test_a_parser_reads_back_the_same_characters(content, kind):
    markdown = markdown_of(table([[content]]) if kind == "table" else element(kind, content))
    tokens = inline_tokens(markdown)
    read = "".join(token.content for token in tokens if token.type == "text")
    assert read.split() == "".join(span.text for span in content).split()
    assert {token.content for token in tokens if token.type == "html_inline"} <= {"<del>", "</del>"}


def test_a_form_s_blank_is_not_escaped_beside_styled_text():
    assert markdown_of(text([Span("Other", is_italic=True), " _____"])) == "*Other* _____"
