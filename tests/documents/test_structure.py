"""What is worked out across a document: levels, joins and running headers."""

import json
import re

import pytest
from markdown_it import MarkdownIt

from foveal.parsers.elements import Span
from tests.support.elements import element, markdown_of, pages, table, text, written

render = MarkdownIt("commonmark").enable("table").render
PROSE = "The seal wears with use. It should be looked at once a month, and the result sent to the office in"


def heading(words, size=None, is_bold=False):
    return element("heading", Span(words, is_bold=is_bold), font_size=size)


def parts(document, **options):
    return written(document, **options).strip().split("\n\n")


@pytest.mark.parametrize(
    ("headings", "levels"),
    [
        ([("2 Use",), ("2.1 Start",), ("2.1.1 Prime",), ("2.2 Stop",), ("3 Care",)], [2, 3, 4, 3, 2]),
        ([("Manual", 24), ("Use", 16), ("Start", 12, True), ("Prime", 12), ("Care", 16)], [1, 2, 3, 4, 2]),
        ([("1 Use", 14), ("1.1 Start", 12), ("Note", 10), ("Tips", 12), ("References", 14)], [2, 3, 4, 3, 2]),
        ([("I. Use",), ("A. Start",), ("B. Stop",), ("II. Care",), ("2024 in brief",)], [2, 3, 3, 2, 2]),
        ([("4.2 Stop", 12), ("5 Care", 12), ("5.1 Oil", 12)], [3, 2, 3]),
    ],
)
def test_heading_levels_hold_across_pages(headings, levels):
    markdown = written(pages(*([heading(*each)] for each in headings)))
    assert [len(marks) for marks in re.findall("^#+", markdown, re.MULTILINE)] == levels


def test_a_list_is_nested_by_indentation_and_goes_on_over_a_page():
    def item(marker, words, top, left):
        return element("list_item", words, top, left, marker=marker)

    first = [item("9.", "Stop", 0.7, 0.11), item("10.", "Drain", 0.75, 0.1), item("(a)", "Oil", 0.8, 0.14)]
    second = [item("(b)", "Water", 0.2, 0.24), item("i.", "Cold", 0.25, 0.28), item("11.", "Lift", 0.3, 0.2)]
    markdown = written(pages(first, second))
    assert markdown.splitlines()[2:] == [
        "9. Stop",
        "10. Drain",
        "    - (a) Oil",
        "      <!-- page 2 -->",
        "    - (b) Water",
        "      - i. Cold",
        "11. Lift",
    ]
    assert (render(markdown).count("<ol"), render(markdown).count("<ul")) == (1, 2)


@pytest.mark.parametrize(
    ("end", "start", "expected"),
    [
        ("The pump must be", "primed first.", "The pump must be <!-- page 2 --> primed first."),
        ("Check the pres-", "sure daily.", "Check the pressure <!-- page 2 --> daily."),
        ("Use a self-", "locking nut.", "Use a self-locking <!-- page 2 --> nut."),
        ("A two-way or two-", "way tap.", "A two-way or two-way <!-- page 2 --> tap."),
        (PROSE, "Leeds by post.", f"{PROSE} <!-- page 2 --> Leeds by post."),
        ("泵。" * 20 + "必须先", "注水。", "泵。" * 20 + "必须先<!-- page 2 -->注水。"),
        ("The pump is off.", "iPads are not.", None),
        ("Signed by the owner", "The next part begins.", None),
    ],
)
def test_a_paragraph_is_joined_across_pages(end, start, expected):
    result = parts(pages([text(end, 0.8)], [text(start, 0.15)]))[1:]
    assert result == ([expected] if expected else [end, "<!-- page 2 -->", start])


def test_what_stands_between_the_parts_stays_on_its_own_page():
    document = pages(
        [
            text("The pump must be", 0.7),
            element("footnote", "1 Or fan.", 0.8),
            element("page_footer", "1", 0.95),
        ],
        [element("picture", top=0.15), text("primed first.", 0.5)],
    )
    assert parts(document) == [
        "<!-- page 1 -->",
        "1 Or fan.",
        "The pump must be <!-- page 2 --> primed first.",
        "![Image](my%20pictures/2.png)",
    ]
    (item,) = [each for each in json.loads(written(document, "json"))["texts"] if "pump" in each["text"]]
    assert [(each["page_no"], each["charspan"]) for each in item["prov"]] == [(1, [0, 17]), (2, [17, 30])]


@pytest.mark.parametrize("change", [{"number": 5}, {"is_incomplete": True}])
def test_nothing_is_joined_across_a_gap(change):
    document = pages([text("The pump must be")], [text("primed first.")])
    vars(document[1]).update(change)
    assert "The pump must be" in parts(document)


def test_a_paragraph_is_joined_across_columns_but_not_along_a_row():
    end = text("The pump must be", 0.8, right=0.48)
    assert markdown_of(end, text("primed.", 0.15, left=0.52)) == "The pump must be primed."
    assert markdown_of(end, text("primed.", 0.8, left=0.52)) == "The pump must be\n\nprimed."
    assert markdown_of(end, text("primed.", 0.84, right=0.48)) == "The pump must be\n\nprimed."


@pytest.mark.parametrize(
    "rest",
    [table([["Part", "Count"], ["Nut", "7"]]), table([["Nut", "7"]]), table([["Nut", "7"]], header=0)],
    ids=["a repeated header", "data marked as a header", "data"],
)
def test_a_table_is_joined_across_pages(rest):
    document = pages([table([["Part", "Count"], ["Bolt", "5"]])], [rest])
    markdown = written(document)
    assert markdown.splitlines()[2:] == [
        "| Part | Count |",
        "| --- | --- |",
        "| Bolt | 5 | <!-- page 2 -->",
        "| Nut | 7 |",
    ]
    assert (render(markdown).count("<th>"), render(markdown).count("<td>")) == (2, 4)
    assert "<!-- page 2 -->\n<tr><td>Nut</td><td>7</td></tr>" in written(document, "html")


@pytest.mark.parametrize(
    "second",
    [
        [table([["Tool", "Price"], ["Saw", "7"]])],
        [table([["Nut", "7", "8"]], header=0)],
        [element("caption", "Table 2"), table([["Part", "Count"], ["Nut", "7"]])],
    ],
)
def test_another_table_is_not_joined(second):
    assert render(written(pages([table([["Part", "Count"], ["Bolt", "5"]])], second))).count("<table>") == 2


def book():
    return pages(
        *(
            [
                element("page_header" if number > 1 else "text", "Pump manual", 0.03),
                element("page_header", f"Section {'ABC'[number - 1]}", 0.06),
                text(f"Body {number}.", 0.3),
                element("page_header", "Mind the step.", 0.5),
                text(f"Total {500 + number}", 0.89),
                text(f"Acme Ltd | Page {number} of 3", 0.93),
                element("page_footer", f"- {number + 10} -", 0.96),
            ]
            for number in (1, 2, 3)
        )
    )


@pytest.mark.parametrize(
    ("headers", "above", "below"),
    [
        ("keep", ["Pump manual", "Section A"], ["Acme Ltd | Page 1 of 3", "\\- 11 -"]),
        ("auto", ["Section A"], []),
        ("drop", [], []),
    ],
)
def test_headers_count_only_within_a_margin(headers, above, below):
    result = parts(book(), headers=headers)
    first_page = result[1 : result.index("<!-- page 2 -->")]
    assert first_page == [*above, "Body 1.", "Mind the step.", "Total 501", *below]


def test_a_page_alone_loses_only_its_number():
    result = parts(book()[1:2])
    assert "Pump manual" in result
    assert [part for part in result if "12" in part] == []


def test_a_page_number_in_a_wide_margin_is_left_out_though_the_model_took_it_for_text():
    kinds = "page_footer", "text", "page_footer"
    document = pages(*([text("Body.", 0.3), element(kind, str(n), 0.83)] for n, kind in enumerate(kinds, 1)))
    assert parts(document)[1::2] == ["Body."] * 3
    assert parts(pages([text("Total", 0.8), text("1", 0.83)]))[1:] == ["Total", "1"]
    assert parts(pages([text("Body.", 0.3), element("page_footer", "Page: 1 / 1", 0.93)]))[1:] == ["Body."]


def test_a_line_that_is_set_like_the_headings_is_one():
    lines = [text(line, font_size=size) for line, size in [("Later", 14), ("Note:", 14), ("Other", 12)]]
    body = text("A paragraph that is longer than all the rest.", font_size=10)
    document = pages([element("heading", "1 First", font_size=14), body, *lines])
    assert parts(document)[3:] == ["## Later", "Note:", "Other"]
