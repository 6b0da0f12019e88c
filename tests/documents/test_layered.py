"""With a sound layer, the model can cost a page its labels, but never a word."""

import re
from collections import Counter
from string import ascii_lowercase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.parsers.doctags_elements import KINDS
from tests.documents.pages import (
    HEIGHT,
    PROSE,
    WIDTH,
    Page,
    ScriptedLLM,
    bar,
    laying_out,
    lines,
    markdown,
    rows,
    tag,
    text,
)

FIGURES = [
    ["Item", "Count", "Price"],
    ["Bolts", "417", "0.904"],
    ["Nuts", "952", "0.855"],
    ["Hinges", "48", "-3.75"],
]
NOTICE = Page(
    text("Notice to tenants", size=16, font="B")
    + lines(PROSE, top=70)
    + rows(FIGURES, (30, 130, 200), top=130)
    + lines(["5. Lift the cover.", "6. Pull the seal out."], top=220, pitch=14)
)
HEADS = [
    tag("title", 28, 25, 170, 45),
    tag("text", 28, 60, 330, 98),
    tag("otsl", 28, 120, 230, 182),
    tag("list_item", 28, 211, 110, 223),
    tag("list_item", 28, 225, 120, 237),
]
WRITTEN = f"""# Notice to tenants

{" ".join(PROSE)}

| Item | Count | Price |
| --- | --- | --- |
| Bolts | 417 | 0.904 |
| Nuts | 952 | 0.855 |
| Hinges | 48 | -3.75 |

5. Lift the cover.
6. Pull the seal out."""


def cells(page):
    (table,) = [element for element in page.elements if element.kind == "table"]
    return [(cell.row, cell.column, cell.text) for cell in table.cells]


def test_the_model_lays_out_a_coarse_picture_and_the_layer_fills_it_in():
    llm = laying_out(*HEADS)
    page = llm.read(NOTICE)
    assert markdown(page) == WRITTEN
    assert (page.source, page.problems) == ("layer", [])
    assert {element.source for element in page.elements} == {"layer"}
    assert {call.edge for call in llm.calls} == {1024}


def test_a_page_whose_boxes_do_not_fit_is_laid_out_again_at_full_resolution():
    fine = laying_out(*HEADS).answer
    llm = ScriptedLLM(lambda call: "</doctag>" if call.edge else fine(call))
    page = llm.read(NOTICE)
    assert (markdown(page), page.problems) == (WRITTEN, [])
    assert llm.calls[-1].edge is None


def test_a_page_that_the_model_cannot_lay_out_is_whole_and_named():
    page = laying_out().read(NOTICE)
    assert markdown(page) == WRITTEN
    assert "could not lay it out" in page.problems[0]


def test_the_order_of_a_model_that_lost_its_way_is_not_followed():
    assert markdown(laying_out(*HEADS[::-1]).read(NOTICE)) == WRITTEN


def test_a_table_that_the_model_calls_text_is_still_a_table():
    assert markdown(laying_out(*HEADS[:2], tag("text", 28, 138, 60, 150), *HEADS[3:]).read(NOTICE)) == WRITTEN


_ACROSS, _DOWN = st.integers(0, WIDTH), st.integers(0, HEIGHT)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(st.builds(tag, st.sampled_from(sorted(KINDS)), _ACROSS, _DOWN, _ACROSS, _DOWN), max_size=6))
def test_each_word_is_placed_once_whatever_the_model_writes(heads):
    page = laying_out(*heads).read(NOTICE)
    placed = " ".join(f"{element.marker} {element.text}" for element in page.elements)
    letters = [Counter(re.findall(r"\w", re.sub(r"\\[a-z]+", "", each))) for each in (placed, WRITTEN)]
    assert letters[0] == letters[1]


def test_columns_are_read_down_and_a_divided_word_is_joined():
    left = [
        "The first of the two columns has",
        "a word at its edge that is di-",
        "vided, and then it comes to an end.",
    ]
    right = [
        "The second of them is read only",
        "after the first, although its lines",
        "stand at just the same heights.",
    ]
    page = laying_out().read(Page(lines(right, left=220) + lines(left)))
    assert [element.text for element in page.elements] == [" ".join(left).replace("- ", ""), " ".join(right)]


def test_code_keeps_its_indents_and_its_angle_brackets():
    code = ["#include <vector>", "if (a<b) {", "    return std::vector<int>();", "}"]
    page = laying_out(tag("code", 28, 30, 220, 80)).read(Page(lines(code, font="M")))
    assert markdown(page) == "\n".join(["```", *code, "```"])


def test_ruled_cells_may_wrap_and_span():
    grid = "".join(bar(25, top, 250, 0.6) for top in (28, 46, 76, 94))
    grid += bar(25, 28, 0.6, 66) + bar(275, 28, 0.6, 66) + bar(160, 28, 0.6, 66) + bar(220, 28, 0.6, 48)
    words = rows([["Task", "Hours", "Cost"], ["Change the oil while", "250", "12"]], (30, 165, 225), pitch=18)
    words += text("The engine is warm", top=70) + rows([["Inspect", "at every start"]], (30, 190), top=88)
    page = laying_out(tag("otsl", 25, 28, 275, 94)).read(Page(grid + words))
    assert cells(page)[3:] == [
        (1, 0, "Change the oil while The engine is warm"),
        (1, 1, "250"),
        (1, 2, "12"),
        (2, 0, "Inspect"),
        (2, 1, "at every start"),
    ]
    assert page.elements[0].cells[-1].column_span == 2


def test_dotted_leaders_part_cells_and_are_no_text():
    table = [
        [f"{name} {'.' * 12}", f"$ {cost}"] for name, cost in (("Bolts", 12), ("Nails", 85), ("Tacks", 40))
    ]
    page = laying_out(tag("otsl", 28, 30, 160, 76)).read(Page(rows(table, (30, 110))))
    assert cells(page)[:2] == [(0, 0, "Bolts"), (0, 1, "$ 12")]


@pytest.mark.parametrize(("denominator", "is_named"), [("4 0", False), ("4 6", True)])
def test_a_fraction_is_read_by_the_model_and_checked_against_the_layer(denominator, is_named):
    latex = rf"x = \frac {{ 1 7 }} {{ {denominator} }}"
    fraction = text("x =", 170, 110) + text("17", 190, 103) + bar(189, 106, 14, 0.5) + text("40", 190, 117)
    layout = laying_out(tag("text", 28, 30, 330, 68), tag("formula", 165, 92, 210, 122)).answer

    def answer(call):
        formula = f"{tag('formula', 0, 0, 420, 300)}{latex}</formula>"
        return formula if "LaTeX" in call.prompt else layout(call)

    page = ScriptedLLM(answer).read(Page(lines(PROSE) + fraction))
    assert bool(page.problems) == is_named
    assert (page.elements[1].text == latex) != is_named
    assert "0" in page.elements[1].text


def test_a_layer_with_a_wrong_map_is_not_used():
    mapping = dict(zip(ascii_lowercase, "zxwvtsrqpnmlkjhgfdcbzxwvts", strict=True))
    whole = f"<doctag>{tag('text', 28, 30, 330, 68)}{' '.join(PROSE)}</text></doctag>"
    llm = ScriptedLLM(lambda call: f"{PROSE[1]}</text>" if call.written else whole)
    page = llm.read(Page(lines(PROSE), mapping))
    assert (page.source, markdown(page), page.problems) == ("model", " ".join(PROSE), [])
