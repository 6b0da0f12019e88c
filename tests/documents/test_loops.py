import json
import random
from itertools import product

import pytest

from foveal.documents.reading.loops import find_loop
from foveal.media.image import open_image
from foveal.media.pages import pages_of
from foveal.media.sources import MediaAccess
from foveal.parsers.markup import DocTags, Markdown
from foveal.utils.words import missing_passages
from tests.support.shared import shared_file

OPENING = "<doctag><text>The start.</text>\n"
DICE = random.Random(0)
FIGURES = "".join(f"<fcel>{DICE.random():.3f}" + "<nl>" * (cell % 8 == 7) for cell in range(480))


def first_cut(text, layer=""):
    """How much had been written when the loop was found, and what is kept."""
    for length in range(100, len(text) + 100, 100):
        if kept := find_loop(text[:length], layer):
            return length, text[:kept]
    return None


def box(top):
    return f"<loc_9><loc_{top}><loc_90><loc_{top + 4}>"


@pytest.mark.parametrize(
    ("loop", "kept"),
    [
        ("- " * 300, "-"),
        ("§" * 600, "§§"),
        ("and so on " * 100, "and so on"),
        ("".join(f"{number}\n" for number in range(7, 300)), "7"),
        ("".join(f"Item {number}. " for number in range(1, 99)), "Item 1."),
        (f"<code>{box(9)}Again</code>\n" * 30, f"<code>{box(9)}Again</code>"),
        ("<otsl>" + "<ecel>" * 300, "<otsl><ecel>"),
        ("<otsl>" + "<ecel><ecel><nl>" * 150, "<otsl><ecel><ecel><nl>"),
    ],
    ids=range(8),
)
def test_a_loop_is_found_early_and_keeps_one_turn(loop, kept):
    length, text = first_cut(OPENING + loop)
    assert text == OPENING + kept
    assert length < len(loop)


@pytest.mark.parametrize(
    "honest",
    [
        "<otsl>" + ("<ecel>" * 20 + "<nl>") * 50,
        "<otsl>" + "".join(f"<fcel>{row}<ecel><fcel>0<nl>" for row in range(60)),
        "<otsl>" + FIGURES,
        "".join(f"<text>{box(12 * row)}Yes or no</text>" for row in range(25)),
        "Contents " + ". " * 70 + "12\nName " + "_" * 120,
    ],
    ids=range(5),
)
@pytest.mark.parametrize("layer", ["", "Scanned by the office"])
def test_honest_repetition_is_left_alone(honest, layer):
    assert first_cut(OPENING + honest, layer) is None


def test_a_text_layer_vouches_for_repeats_and_bounds_the_length():
    lines = "All work and no play. " * 40
    assert first_cut(OPENING + lines)
    assert not first_cut(OPENING + lines, lines)
    drifting = "".join(f"See also the section called {a}{b}. " for a, b in product("abcdefghijkl", repeat=2))
    assert not first_cut(OPENING + drifting)
    length, kept = first_cut(OPENING + drifting, "The start. See also the section called aa.")
    assert length < 1500
    assert OPENING < kept < OPENING + drifting[:800]


def test_recorded_pages_are_cut_only_if_they_loop():
    endings = {"loops-on-dashes.pdf": "STATES\n\n2     -", "loops-on-bullets.pdf": "CSOs<nl><fcel>§§"}
    for answer in map(json.loads, shared_file("documents/answers.jsonl").read_text().splitlines()):
        page = pages_of(shared_file(f"documents/{answer['file']}"))[0]
        for layer in (open_image(page, MediaAccess(None, True)).text_layer(), ""):
            if cut := first_cut(answer["text"], layer):
                assert cut[1].endswith(endings[answer["file"]])
                assert cut[0] - len(cut[1]) < 400
            assert bool(cut) == (answer["file"] in endings)


def test_what_is_open_is_closed():
    table = f"<otsl>{box(1)}<fcel>a<nl></otsl>\n"
    assert [each.text for each in DocTags().elements(table * 2 + "<otsl><fcel>b")] == ["a", "b"]
    assert [each.text for each in Markdown().elements("```markdown\n# Title\n```")] == ["Title"]
    assert [each.text for each in Markdown().elements("Run:\n```sh\nls")] == ["Run:", "ls"]


def test_only_what_was_not_read_comes_from_the_layer():
    layer = ["One two three. Four five six (seven). Eight nine ten.", "Total", "A word is misread here."]
    assert missing_passages("Eight nine ten. one two three. A ward is misread here", layer) == [
        "Four five six (seven).",
        "Total",
        "",
    ]
    assert missing_passages("", layer) == layer
