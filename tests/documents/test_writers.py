"""Each format, from the same elements."""

import copy
import json
import sys

import pytest
from docling_core.types.doc.document import DoclingDocument

from foveal import ConfigError
from foveal.documents.document import report
from foveal.documents.page import ReadPage
from foveal.parsers import doctags_elements
from foveal.parsers.elements import Cell, Span
from tests.support.elements import element, markdown_of, pages, table, text, written

FORMATS = ["md", "html", "json", "doctags"]
MERGED = "<ched>Site<ched>Flow<lcel><nl><ucel><ched>In<ched>Out<nl>"
MERGED += "<fcel>Hill<fcel>1<fcel>2<nl><ucel><ecel><fcel>3<nl>"


def otsl(content):
    return element("table", top=0.5, cells=doctags_elements.cells_of(content))


def sample():
    return pages(
        [
            element("page_header", "Draft", 0.02),
            element("title", "Pumps", 0.2, source="layer"),
            element("heading", "1 Use", 0.3),
            text(["Wait ", Span("ten", is_struck=True), " ", Span("two", link="https://a.org/"), "."], 0.35),
            element("list_item", "Lift", 0.4, marker="5."),
            element("list_item", "Gently", 0.42, left=0.15, marker="•"),
            otsl(MERGED),
            element("caption", "Table 1", 0.46),
        ],
        [
            element("picture", "Inlet", 0.2, height=0.2),
            element("code", "#include <vector>\n  ```", 0.5, language="C++"),
            element("formula", Span("a^2", is_math=True), 0.6),
            element("checkbox", "Done", 0.7, marker="x"),
            element("checkbox", "Paid", 0.72),
        ],
    )


def test_markdown():
    assert written(sample()).split("\n\n") == [
        "<!-- page 1 -->",
        "Draft",
        "# Pumps",
        "## 1 Use",
        "Wait ~~ten~~ [two](https://a.org/).",
        "5. Lift\n   - Gently",
        "Table 1",
        "| Site | Flow | Flow |\n| --- | --- | --- |\n| | In | Out |\n| Hill | 1 | 2 |\n| Hill | | 3 |",
        "<!-- page 2 -->",
        "![Image](my%20pictures/2.png)",
        "Inlet",
        "````c++\n#include <vector>\n  ```\n````",
        "$$a^2$$",
        "- [x] Done\n- [ ] Paid\n",
    ]


@pytest.mark.parametrize(
    "part",
    [
        "<title>report</title>",
        '<h2 dir="auto">1 Use</h2>',
        'Wait <del>ten</del> <a href="https://a.org/">two</a>.',
        '<li value="5">Lift<ul dir="auto">\n<li>Gently</li></ul></li></ol>',
        '<tr><th rowspan="2">Site</th><th colspan="2">Flow</th></tr>\n<tr><th>In</th><th>Out</th></tr>',
        "<tr><td></td><td>3</td></tr>",
        '<img src="my%20pictures/2.png" alt="Picture"><p dir="auto">Inlet</p>',
        "<pre><code>#include &lt;vector&gt;",
        "<msup><mi>a</mi><mn>2</mn></msup>",
        '<input type="checkbox" disabled checked> Done',
    ],
)
def test_html(part):
    assert part in written(sample(), "html")


def test_json_is_a_docling_document_with_pages_boxes_headers_and_sources():
    stored = json.loads(written(sample(), "json", headers="drop"))
    document = DoclingDocument.model_validate(stored)
    header, title = document.texts[:2]
    assert (header.label, header.content_layer, header.text) == ("page_header", "furniture", "Draft")
    assert title.prov[0].bbox.as_tuple() == (100, 400, 900, 440)
    assert [stored["foveal"]["sources"][item.self_ref] for item in (header, title)] == ["model", "layer"]
    assert [page.size.height for page in document.pages.values()] == [2000, 2000]
    assert document.tables[0].caption_text(document) == "Table 1"
    assert [cell.text for cell in document.tables[0].data.grid[3]] == ["Hill", "", "3"]
    assert stored["pictures"][0]["image"]["uri"] == "my pictures/2.png"
    assert document.pictures[0].children[0].resolve(document).text == "Inlet"
    exported = document.export_to_markdown()
    assert exported.startswith("# Pumps\n\n## 1 Use\n\nWait ~~ten~~ [two](https://a.org/).\n\n5. Lift\n")
    assert exported.count("Table 1") == 1


def test_doctags_are_read_back_as_they_were_written():
    once = written(sample(), "doctags")
    assert f"{MERGED}<caption><loc_50><loc_230><loc_450><loc_240>Table 1</caption></otsl>" in once
    again = pages(*(doctags_elements.elements(page) for page in once.split("<page_break>")))
    assert written(again, "doctags") == once
    spelt = written(pages([text("a </text><loc_1> b")]), "doctags")
    assert [each.text for each in doctags_elements.elements(spelt)] == ["a < /text>< loc_1> b"]


@pytest.mark.parametrize("to", FORMATS)
def test_what_is_missing_is_marked_and_the_pages_are_left_as_they_are(to):
    document = [*sample(), ReadPage(3, "failed", problems=["it is torn"]), ReadPage(4, "blank")]
    document[0].is_incomplete = True
    before = copy.deepcopy(document)
    result = written(document, to)
    assert result.count("missing") == (4 if to == "json" else 2)
    assert "[Part of page 1 may be missing.]" in result
    assert "[Page 3 is missing: it could not be read.]" in result
    assert document == before
    assert report(document[2]) == {"number": 3, "source": "failed", "problems": ["it is torn"], "seconds": 0}


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(
    "content",
    [
        "<fcel>" + "word " * 800 + "<lcel>" * 80 + "<nl>" + ("<ucel>" + "<xcel>" * 80 + "<nl>") * 80,
        "<fcel>word" + "<ecel>" * 2000 + "<nl>" + "<fcel>a<nl>" * 2000,
    ],
    ids=["one large cell", "one long row"],
)
def test_a_table_grows_no_faster_than_its_tags(to, content):
    result = written(pages([otsl(content)]), to)
    assert result.count("word") in (content.count("word"), 2 * content.count("word"))  # JSON has `orig` too.
    assert len(result) < 60 * len(content)


@pytest.mark.parametrize(
    ("rows", "header"),
    [
        ([["Part", "2023", "2024"], ["Bolt", "5", "6"]], "| Part | 2023 | 2024 |"),
        ([[Span("Part", is_bold=True), Span("Use", is_bold=True)], ["Bolt", "Holds"]], "| Part | Use |"),
        ([["Nut", "3", "4"], ["Bolt", "5", "6"]], "| | | |"),
        ([["Name", "Ann"], ["Town", "Leeds"], ["Age", "41"]], "| | |"),
    ],
)
def test_an_unmarked_first_row_is_a_header_only_if_it_differs_from_the_data(rows, header):
    assert markdown_of(table(rows, header=0)).splitlines()[0] == header


def test_only_json_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "foveal.documents.writers.docling", None)
    assert "Pumps" in written(sample(), "md")
    assert "Pumps" in written(sample(), "html")
    with pytest.raises(ConfigError, match=r"pip install 'foveal\[documents\]'"):
        written(sample(), "json")


def test_a_heading_has_no_emphasis_of_its_own_and_a_footnote_s_mark_stands_apart():
    heading = element("heading", [Span("Nuts", is_italic=True)])
    footnote = element("footnote", [Span("12", script="super"), "The set"])
    assert markdown_of(heading, footnote) == "## Nuts\n\n$^{12}$ The set"


def test_a_merged_value_stands_in_each_column_and_a_remark_once():
    cells = [Cell(0, 0, [Span("In glass")], 1, 2), Cell(1, 0, [Span("Oil")]), Cell(1, 1, [Span("EUR")], 1, 2)]
    assert markdown_of(element("table", cells=cells)).endswith("| In glass | | |\n| Oil | EUR | EUR |")
