"""Pages from models that write Markdown."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.parsers.markup import Markdown
from tests.support.elements import markdown_of, pages, written


def again(markdown):
    return markdown_of(*Markdown().elements(markdown), headers="keep")


@pytest.mark.parametrize(
    "markdown",
    [
        "# Title\n\n## Part\n\n### Detail\n\nA **bold**, *slanted* and ~~struck~~ [link](https://example.org).",
        "4. Mix\n   - well\n   - long\n9. Bake\n\nThen\n\n- [x] Tea\n- [ ] Jam",
        "| Item | Price |\n| --- | --- |\n| Tea \\| jam | $x_1$ |",
        "| | |\n| --- | --- |\n| Name | Ann |",
        "Since $a_1 * b_2$ holds,\n\n$$E = mc^2$$\n\nit costs $5 or $6.",
        "```cpp\n#include <vector>\n\n  int *a, *b;\n```",
        "1284500 is C&DS",
    ],
)
def test_markdown_is_written_as_it_was_read(markdown):
    assert again(markdown) == again(f"```markdown\n{markdown}\n```") == markdown


@pytest.mark.parametrize(
    ("markdown", "texts"),
    [
        ("Use <vector> and <a@b.org>, if a<b and c>d", ["Use <vector> and a@b.org, if a<b and c>d"]),
        ("<script>\nalert(1)", ["<script> alert(1)"]),
        ("2*3*4 and __init__, a\\_b &amp; c", ["2*3*4 and __init__, a_b & c"]),
        ("[1]: Smith\n\n    Indented\nline", ["[1]: Smith", "Indented line"]),
        ("| a |\n|---|\n| b | c |", ["a b c"]),
        ("\\[\nx\n- y\n\\]\nand \\(z\\)", ["x - y", "and z"]),
        ("One ![image](http://a/b.png) two ![A cat](c.png)", ["One", "", "two", "A cat"]),
        ("<table>Lost<tr><td>a<table><tr><td>b<td>c</table><td>d<br>e", ["a  b c d e", "Lost"]),
    ],
)
def test_no_text_is_lost(markdown, texts):
    found = [element.text.split() for element in Markdown().elements(markdown)]
    assert found == [text.split() for text in texts]


def test_an_html_table_keeps_its_merged_cells_and_its_caption():
    table, caption = Markdown().elements(
        '<table border="1"><caption>Prices</caption><thead><tr><th rowspan="2">Item</th><th colspan=2>Price'
        "<tr><th>Old<th>m<sup>2</sup></thead><tr><td rowspan=9>Tea<td>$x^2$</td><td></td></tr></table>"
    )
    assert (caption.kind, caption.text) == ("caption", "Prices")
    assert [(c.text, c.row, c.column, c.row_span, c.column_span, c.is_header) for c in table.cells] == [
        ("Item", 0, 0, 2, 1, True),
        ("Price", 0, 1, 1, 2, True),
        ("Old", 1, 1, 1, 1, True),
        ("m2", 1, 2, 1, 1, True),
        ("Tea", 2, 0, 1, 1, False),
        ("x^2", 2, 1, 1, 1, False),
        ("", 2, 2, 1, 1, False),
    ]
    assert table.cells[3].spans[1].script == "super"
    assert table.cells[5].spans[0].is_math


def test_a_table_grows_no_faster_than_its_tags():
    markdown = "<table>" + "<tr><td rowspan=99999 colspan=99999>word" * 500
    assert len(again(markdown)) < 20 * len(markdown)
    assert again(markdown).count("word") >= 500


PIECES = "<table> </table> <tr> <td> </td> <th> <li> </ul> <ol> <b> </p> <pre> <math> </math> $$ ``` | # - 1."


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*PIECES.split(), "\n", "\n\n", "word", "word"]), max_size=16))
def test_any_markup_keeps_its_words(pieces):
    markdown = " ".join(["Start\n", *pieces]).replace("``` ", "```\n")
    elements = Markdown().elements(markdown)
    assert sum(element.text.count("word") for element in elements) == pieces.count("word")
    for to in ("md", "html", "doctags"):
        assert "Start" in written(pages(elements), to)
