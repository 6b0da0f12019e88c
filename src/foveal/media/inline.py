"""Media spelt out in a string: `data:` URLs and bare base64."""

import binascii
from urllib.parse import unquote_to_bytes

from foveal.errors import MediaError
from foveal.media.formats import HEAD_BYTES, MEDIA_FORMATS, format_of
from foveal.media.limits import ByteLimit

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n"


def split_data_url(url: str) -> tuple[str, bool, str]:
    """The media type, whether the payload is base64, and the payload."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise MediaError("a data: URL needs a comma before its data")
    media_type, *parameters = (word.strip().lower() for word in header[len("data:") :].split(";"))
    return media_type, "base64" in parameters, payload


def decode_data_url(url: str, limit: ByteLimit) -> bytes:
    _, is_base64, payload = split_data_url(url)
    if is_base64:
        return decode_base64(payload, limit)
    limit.check(len(payload) - 2 * payload.count("%"))
    return unquote_to_bytes(payload.encode(errors="replace"))


def decode_base64(text: str, limit: ByteLimit) -> bytes:
    """Takes either alphabet, with or without padding and line breaks, and nothing else."""
    digits = _standard_digits(text)
    limit.check(len(digits) * 3 // 4)
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise MediaError("the base64 text has a stray character or is cut short") from None


def is_base64_media(text: str) -> bool:
    """Whether `text` begins as an encoded file does. A JPEG's base64 starts with a slash, like a path."""
    digits = _standard_digits(text[: 2 * HEAD_BYTES])[:32]
    try:
        return format_of(binascii.a2b_base64(digits, strict_mode=True)) in MEDIA_FORMATS
    except binascii.Error:
        return False


def _standard_digits(text: str) -> bytes:
    return text.encode("ascii", errors="replace").translate(_URL_SAFE_TO_STANDARD, _WHITESPACE).rstrip(b"=")
