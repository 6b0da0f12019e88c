"""A layer has the words that the drawn page shows, in the order in which they are read."""

import pytest

from tests.documents.pages import Page, bar, text


def shown(content, **options):
    return [line.text for line in Page(content, **options).open().layer().lines]


@pytest.mark.parametrize(
    "hidden",
    [
        text("Secret 4417", top=80) + bar(28, 70, 80, 14),
        bar(28, 70, 80, 14) + text("Secret 4417", top=80),
        text("Secret 4417", top=80) + "1 g " + bar(28, 70, 80, 14),
        text("Secret 4417", top=80, before="1 g"),
        text("Secret 4417", top=80, before="3 Tr"),
        text("Secret 4417", top=80, size=0.5),
        text("Secret 4417", top=280),
        "q 0 0 5 5 re W n " + text("Secret 4417", top=80) + "Q",
        text("Secret 4417", top=80) + bar(28, 73.5, 80, 10),
    ],
    ids=["under", "on black", "white box", "white", "unpainted", "tiny", "cropped", "clipped", "tips show"],
)
def test_words_that_a_reader_cannot_see_are_left_out(hidden):
    assert shown(text("Notice to tenants") + hidden, page="/CropBox[0 50 420 300]") == ["Notice to tenants"]


def test_words_typed_over_a_bar_do_not_vouch_for_those_under_it():
    content = text("Secret 4417") + bar(28, 30, 80, 14) + text("Withheld here", before="1 g")
    assert shown(content) == ["Withheld here"]


def test_a_bar_takes_only_the_words_that_it_covers():
    assert shown(text("paid 4417 in May", font="M") + bar(58, 30, 28, 14)) == ["paid", "in May"]


def test_a_letter_whose_middle_is_empty_is_shown():
    assert shown(text("L U J 7 r", size=24)) == ["L U J 7 r"]


def test_text_that_is_drawn_twice_to_look_bold_counts_once():
    assert shown(text("Total due") + text("Total due", left=30.3)) == ["Total due"]


def test_signs_stay_as_they_are_printed_and_ligatures_become_letters():
    assert shown(text("10\xb3 and 1\xbd #ne"), mapping={"#": "ﬁ"}) == ["10³ and 1½ fine"]


def test_arabic_comes_in_logical_order_and_in_plain_letters():
    forms = dict(zip("abcdef", "\ufe8f\ufe8e\ufe98\ufedb\ufef2\ufed3", strict=True))
    assert shown(text("2024 abcd ef"), mapping=forms) == ["في كتاب 2024"]


def test_a_page_whose_text_runs_sideways_is_turned():
    layer = Page(text("Read this upright"), page="/Rotate 90").open().layer()
    (line,) = layer.lines
    assert (layer.turn, line.text) == (90, "Read this upright")
    assert line.box.width > 5 * line.box.height
    assert layer.pixels.shape[1] > layer.pixels.shape[0]


def test_only_the_words_that_a_line_crosses_are_struck():
    content = text("within ninety thirty days", font="M") + bar(72, 36.5, 36, 0.7) + bar(114, 42, 36, 0.7)
    (line,) = Page(content).open().layer().lines
    assert [word.text for word in line.words if word.is_struck] == ["ninety"]
