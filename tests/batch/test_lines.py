import io

from hypothesis import given
from hypothesis import strategies as st

from foveal.batch.lines import Line, read_lines

# Unicode's other line separators, and NUL, are in: they end no line.
INSIDE = st.text(st.characters(codec="utf-8", exclude_characters="\r\n") | st.sampled_from("\x85\u2028\x0c"))
TEXTS = st.lists(st.just("") | INSIDE.map(lambda text: '{"' + text + '"}'), min_size=1)
MARKED = [(name, "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
ENCODINGS = st.sampled_from([*MARKED, ("utf-8", ""), ("utf-16-le", ""), ("utf-16-be", "")])
ENDINGS = st.sampled_from(["\n", "\r\n", "\r"])


def read(data, **options):
    return list(read_lines(io.BytesIO(data), **options))


@given(TEXTS, ENCODINGS, ENDINGS, st.sampled_from(["", " ", "\t "]), st.booleans())
def test_lines_and_their_numbers_do_not_depend_on_how_a_file_was_saved(texts, encoding, ending, pad, ended):
    name, mark = encoding
    saved = mark + ending.join(pad + text + pad for text in texts) + ending * ended
    assert read(saved.encode(name)) == [Line(number, text) for number, text in enumerate(texts, 1) if text]


@given(TEXTS, st.data())
def test_undecodable_bytes_cost_only_their_line(texts, data):
    name, damage = data.draw(
        st.sampled_from([("utf-8", b"\xe9"), ("utf-8", b"\xf0\x9f"), ("utf-16-le", b"\0\xd8")])
    )
    victim = data.draw(st.integers(0, len(texts) - 1))
    lines = [t.encode(name) + damage * (i == victim) + "\n".encode(name) for i, t in enumerate(texts)]
    found = read("\ufeff".encode(name) + b"".join(lines))
    assert [line.number for line in found if line.problem] == [victim + 1]
    assert [line.text for line in found if not line.problem] == [
        text for index, text in enumerate(texts) if text and index != victim
    ]


@given(st.lists(st.integers(1, 40), min_size=1), ENDINGS)
def test_a_line_that_is_too_long_costs_only_itself(lengths, ending):
    found = read(ending.join("x" * length for length in lengths).encode(), max_length=20)
    assert found == [
        Line(number, "x" * length) if length <= 20 else Line(number, "", "is longer than 20 characters")
        for number, length in enumerate(lengths, 1)
    ]


@given(st.binary())
def test_any_bytes_give_rising_numbers_and_text_that_can_be_stored(data):
    found = read(data)
    assert [line.number for line in found] == sorted({line.number for line in found})
    assert all(line.problem or line.text.encode() for line in found)


def test_files_joined_on_windows():
    assert read("\ufeff{}\r\n\ufeff[]\r\n\x1a".encode()) == [Line(1, "{}"), Line(2, "[]")]
