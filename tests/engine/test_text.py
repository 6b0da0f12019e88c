from itertools import accumulate, pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.engine.detokenizer import TextStream


def stream(pieces, stops=(), include_stop=False):
    """The text after each piece, and at the end."""
    text, seen = TextStream(stops, include_stop), []
    for piece in pieces:
        stop = text.push(piece)
        seen.append(text.take())
        if stop:
            break
    text.finish()
    return list(accumulate([*seen, text.take()]))


def test_a_character_is_held_back_only_until_its_last_byte():
    data = "🙂中".encode()
    assert stream([bytes([byte]) for byte in data]) == ["", "", "", "🙂", "🙂", "🙂", "🙂中", "🙂中"]


def test_an_answer_that_ends_inside_a_character_says_so():
    assert stream([b"a", "中".encode()[:2]])[-1] == "a\ufffd"


@pytest.mark.parametrize("cuts", list(product([False, True], repeat=5)))
def test_no_part_of_a_stop_string_is_sent_however_it_is_split(cuts):
    data = b"aEENDb"
    bounds = [0, *(index + 1 for index, cut in enumerate(cuts) if cut), len(data)]
    texts = stream([data[start:end] for start, end in pairwise(bounds)], ["END"])
    assert set(texts) <= {"a", "aE"}
    assert texts[-1] == "aE"


@given(
    pieces=st.lists(st.lists(st.sampled_from(b"ab\xc3\xa9\xff"), max_size=4).map(bytes), max_size=8),
    stops=st.lists(st.text("abé", min_size=1, max_size=3), max_size=3),
    include_stop=st.booleans(),
)
def test_streamed_text_grows_into_the_whole_reply(pieces, stops, include_stop):
    texts = stream(pieces, stops, include_stop)
    assert all(later.startswith(earlier) for earlier, later in pairwise(texts))
    whole = b"".join(pieces).decode(errors="replace")
    ends = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    assert texts[-1] == (whole[: min(ends)[0 if include_stop else 1]] if ends else whole)
