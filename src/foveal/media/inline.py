"""Media spelt out in a string: `data:` URLs and bare base64.

Text is read a stride at a time, so that the result is the only large allocation and other threads can run.
"""

import binascii
import io
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from foveal.errors import MediaError
from foveal.media.cancellation import check_cancelled
from foveal.media.formats import HEAD_BYTES, MEDIA_FORMATS, format_of
from foveal.media.limits import ByteLimit

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n"
_STRIDE = 2**16
_LONGEST_HEADER = 4096


def read_data_header(url: str) -> tuple[bool, int]:
    """Whether the payload is base64, and where it starts."""
    if (comma := url.find(",", 0, _LONGEST_HEADER)) < 0:
        raise MediaError("a data: URL needs a comma before its data")
    _, *parameters = (word.strip().lower() for word in url[:comma].split(";"))
    return "base64" in parameters, comma + 1


def decode_data_url(url: str, limit: ByteLimit) -> bytes:
    is_base64, start = read_data_header(url)
    decode = _from_base64 if is_base64 else _from_percents
    return _joined(decode(_strides(url, start, len(url))), limit)


def decode_base64(text: str, limit: ByteLimit, start: int = 0, end: int | None = None) -> bytes:
    """Takes either alphabet, with or without padding and line breaks, and nothing else."""
    return _joined(_from_base64(_strides(text, start, len(text) if end is None else end)), limit)


def is_base64_media(text: str) -> bool:
    """Whether `text` begins as an encoded file does. A JPEG's base64 starts with a slash, like a path."""
    digits = _standard_digits(text[: 2 * HEAD_BYTES]).rstrip(b"=")
    try:
        if format_of(binascii.a2b_base64(digits[:32], strict_mode=True)) in (*MEDIA_FORMATS, "PDF"):
            return True
        return format_of(binascii.a2b_base64(digits[: len(digits) // 4 * 4], strict_mode=True)) == "PDF"
    except binascii.Error:
        return False


def _strides(text: str, start: int, end: int) -> Iterator[str]:
    return (text[first : min(first + _STRIDE, end)] for first in range(start, end, _STRIDE))


def _joined(pieces: Iterable[bytes], limit: ByteLimit) -> bytes:
    file = io.BytesIO()
    for piece in pieces:
        check_cancelled()
        limit.check(file.tell() + len(piece))
        file.write(piece)
    return file.getvalue()  # the buffer itself, not a copy


def _from_base64(strides: Iterable[str]) -> Iterator[bytes]:
    rest, has_ended = b"", False
    try:
        for stride in strides:
            padded = _standard_digits(stride)
            new = padded.rstrip(b"=")
            if b"=" in new or (has_ended and new):
                raise binascii.Error
            has_ended = has_ended or new != padded
            digits = rest + new
            whole = len(digits) - len(digits) % 4
            yield binascii.a2b_base64(digits[:whole], strict_mode=True)
            rest = digits[whole:]
        yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
    except binascii.Error:
        raise MediaError("the base64 text has a stray character or is cut short") from None


def _from_percents(strides: Iterable[str]) -> Iterator[bytes]:
    rest = b""  # an escape that the next stride may finish
    for stride in strides:
        try:
            data = rest + stride.encode()
        except UnicodeEncodeError:
            raise MediaError("the data: URL has a stray character") from None
        cut = data.rfind(b"%", -2)
        whole, rest = (data, b"") if cut < 0 else (data[:cut], data[cut:])
        yield unquote_to_bytes(whole)
    yield rest


def _standard_digits(text: str) -> bytes:
    return text.encode("ascii", errors="replace").translate(_URL_SAFE_TO_STANDARD, _WHITESPACE)
