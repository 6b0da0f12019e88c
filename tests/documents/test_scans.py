"""The model reads every word of a page without a sound layer. What it misses is mended or named."""

from types import SimpleNamespace

import numpy as np
import pytest

import foveal
from foveal.parsers.markup import Markdown
from tests.documents.pages import PROSE, Page, ScriptedLLM, lines, markdown, tag, text
from tests.support.shared import shared_file

CLOSING = ["We are sorry for the trouble, and we thank all of you for waiting."]
NOTICE = Page(lines(PROSE) + lines(CLOSING, top=150))
FIRST = f"<doctag>{tag('text', 28, 30, 330, 68)}{' '.join(PROSE)}</text>\n"
WHOLE = f"{FIRST}{tag('text', 28, 140, 330, 154)}{CLOSING[0]}</text></doctag>"
WRITTEN = f"{' '.join(PROSE)}\n\n{CLOSING[0]}"


@pytest.fixture(scope="module")
def scan():
    return NOTICE.open().decode()


def test_a_page_without_ink_costs_no_call():
    dice = np.random.default_rng(0)
    leaf = dice.normal(235, 6, (1100, 850, 1)).clip(0, 255).astype(np.uint8).repeat(3, axis=2)
    leaf[:, :12] = 90  # A scanner leaves a shadow at the edge.
    llm = ScriptedLLM(lambda _: "An invented paper")
    pages = [llm.read(source) for source in (Page(""), Page(text("Secret", before="1 g")), leaf)]
    assert [(page.source, page.elements, page.problems) for page in pages] == [("blank", [], [])] * 3
    assert not llm.calls


@pytest.mark.parametrize("quarters", range(4))
def test_a_scan_is_read_upright(scan, quarters):
    llm = ScriptedLLM(
        lambda call: WHOLE if np.array_equal(call.picture.pixels, scan) else ("<text>שלום", -2.0)
    )
    page = llm.read(np.rot90(scan, -quarters).copy())
    assert (page.turn, markdown(page), page.problems) == (90 * quarters, WRITTEN, [])


def test_print_that_the_model_passed_over_is_read_alone(scan):
    alone = f"{tag('text', 15, 22, 360, 42)}{CLOSING[0]}</text>"
    alone += f"{tag('text', 15, 100, 360, 120)}An invention, where the paper is empty</text>"
    page = ScriptedLLM(lambda call: alone if call.edge else FIRST).read(scan)
    assert (markdown(page), page.problems) == (WRITTEN, [])


@pytest.mark.parametrize("answer", [FIRST, "", "<doctag><picture><other></picture></doctag>"])
def test_print_that_stays_unread_is_named_and_marked(scan, answer):
    page = ScriptedLLM(lambda call: "" if call.edge else answer).read(scan)
    assert page.problems
    assert markdown(page).endswith("*[Part of page 1 may be missing.]*")
    assert "other" not in markdown(page)


def test_a_page_that_the_model_is_unsure_of_is_named(scan):
    page = ScriptedLLM(lambda _: (WHOLE, -0.9)).read(scan)
    assert page.turn == 0
    assert "unsure" in page.problems[0]


@pytest.mark.parametrize("markup", [None, Markdown()])
def test_lines_that_the_model_left_out_are_added_from_the_visible_layer(markup):
    source = Page(
        lines(PROSE) + lines(CLOSING, top=150) + text("The secret is in the safe", top=200, before="1 g")
    )
    page = ScriptedLLM(lambda _: " ".join(PROSE) if markup else FIRST).read(
        source, markup, text_source="model"
    )
    assert markdown(page) == WRITTEN
    assert "left out" in page.problems[0]


@pytest.mark.parametrize(
    "answer", [WHOLE.replace("nine", "9"), "<text>" + "Widgets outperform baselines. " * 3]
)
def test_words_or_numbers_that_are_not_printed_are_named(answer):
    page = ScriptedLLM(lambda _: answer).read(NOTICE, text_source="model")
    assert "the text layer does not have" in page.problems[-1]
    assert CLOSING[0] in markdown(page)


def test_the_model_goes_on_after_a_loop_is_cut():
    rest = f"{tag('text', 28, 140, 330, 154)}{CLOSING[0]}</text></doctag>"
    llm = ScriptedLLM(lambda call: rest if call.written else FIRST.replace("</text>\n", " -" * 999))
    page = llm.read(NOTICE, text_source="model")
    assert (page.loops, page.problems) == (1, [])
    assert markdown(page) == WRITTEN.replace("finished.", "finished. -")


@pytest.mark.parametrize(
    ("ending", "limit", "problem"), [("§" * 999, 2000, "kept looping"), (" " * 99, 100, "limit on tokens")]
)
def test_an_unfinished_answer_is_named(scan, ending, limit, problem):
    llm = ScriptedLLM(lambda call: "" if call.edge else FIRST * (not call.written) + ending)
    page = llm.read(scan, max_tokens=limit)
    assert any(problem in each for each in page.problems)
    assert page.is_incomplete
    assert markdown(page).startswith(" ".join(PROSE))


def test_thoughts_are_no_part_of_the_page():
    llm = ScriptedLLM(lambda _: f"<think>It is a notice.</think>{WRITTEN}")
    (end,) = llm.get_tokenizer().encode("</think>")
    llm.info.thoughts = SimpleNamespace(count=lambda _, answer: answer.index(end) + 1)
    assert markdown(llm.read(NOTICE, Markdown())) == WRITTEN


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("faults/code.pdf", ["#include <vector>", "~~ninety days~~ thirty days"], []),
        ("faults/garbled-layer.pdf", ["Newspapers and maps must stay in the building."], ["1HZVSDSHUV"]),
        ("faults/manual.pdf", ["\n5. Lift the cover", "(https://example.com/parts/seals)", "#### 2.1.1"], []),
        ("faults/upside-down-scan.pdf", ["Docling bundles PDF document conversion"], []),
        ("documents/paper-table.pdf", ["| OTSL | 0.938 | 0.904 | 0.927 |"], ["0.909 | 0.927"]),
        ("documents/invoice.pdf", ["$ 262.90", "Tax 15% on $ 112.90", "$ 16.94"], []),
        ("documents/loops-on-dashes.pdf", ["CHARLES M. SEVILLA"], ["- " * 30]),
    ],
)
def test_real_pages_with_the_default_model(name, present, absent, tmp_path):
    (result,) = foveal.convert(shared_file(name), tmp_path)
    written = result.output.read_text()
    assert [each for each in present if each not in written] == []
    assert [each for each in absent if each in written] == []
