"""`data:` URLs, against the standard library, with strides so short that every seam is met."""

import base64
import re
import tracemalloc
from unittest import mock
from urllib.parse import quote_from_bytes, unquote_to_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.errors import MediaError
from foveal.media import inline
from foveal.media.limits import ByteLimit
from foveal.media.sources import MediaAccess, open_blob

STRIDES = st.integers(1, 9)
HEADERS = st.sampled_from(["data:", "data:image/png", "DATA:image/jpeg; charset=utf-8"])
WELL_FORMED = re.compile(r"(?:[\w+/-]{4})*(?:[\w+/-]{2,3})?=*", re.ASCII)


def decoded(url, stride, limit=1000):
    with mock.patch.object(inline, "_STRIDE", stride):
        return inline.decode_data_url(url, ByteLimit(limit, "the limit"))


@given(st.binary(max_size=40), HEADERS, STRIDES, st.data())
def test_every_spelling_gives_its_bytes_under_an_exact_limit(data, header, stride, choices):
    text = choices.draw(st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]))(data).decode()
    text = text.rstrip("=") if choices.draw(st.booleans()) else text
    for place in choices.draw(st.lists(st.integers(0, len(text)), max_size=4)):
        text = text[:place] + choices.draw(st.sampled_from([" ", "\r\n", "\t"])) + text[place:]
    for url in (f"{header};Base64,{text}", f"{header},{quote_from_bytes(data)}"):
        assert decoded(url, stride, len(data)) == data
        with pytest.raises(MediaError, match="the limit"):
            decoded(url, stride, len(data) - 1)


@given(st.text("AAAz9+_= \n,é\0", max_size=12), STRIDES)
def test_base64_is_read_whole_or_refused(text, stride):
    digits = re.sub("[ \n]", "", text)
    if WELL_FORMED.fullmatch(digits):
        assert decoded(f"data:;base64,{text}", stride) == base64.urlsafe_b64decode(digits.rstrip("=") + "==")
    else:
        with pytest.raises(MediaError, match="stray character or is cut short"):
            decoded(f"data:;base64,{text}", stride)


@given(st.text("%%4a,gé", max_size=12), STRIDES)
def test_unfinished_escapes_stay_and_count_towards_the_limit(text, stride):
    expected = unquote_to_bytes(text)
    assert decoded(f"data:,{text}", stride, len(expected)) == expected
    with pytest.raises(MediaError, match="the limit"):
        decoded(f"data:,{text}", stride, len(expected) - 1)


def test_a_lone_surrogate_is_not_replaced():
    with pytest.raises(MediaError, match="stray"):
        decoded("data:,a\ud800", 4)


@pytest.mark.parametrize(("header", "piece"), [("data:;base64,", "AAAA"), ("data:,", "a" * 60 + "%00")])
def test_the_result_is_the_only_large_allocation(header, piece):
    url = header + piece * (4_000_000 // len(piece))
    tracemalloc.start()
    try:
        size = open_blob(url, MediaAccess(), "image").size
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size <= peak < 1.5 * size
