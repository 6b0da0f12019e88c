"""The last line of an output, by which a later run knows it as its own, even without a journal.

It is a digest of the text and of all that the text was made from, and lists the pages to check.
"""

import hashlib
import re
from collections.abc import Sequence

# What stands before and after the seal, in place of the document's last line break or brace.
_IN_A_COMMENT = b"\n\n<!-- foveal ", b" -->\n"
_IN_JSON = b',\n  "foveal_seal": "', b'"\n}\n'
_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")  # so that no search for a number finds it
_LETTERS = 20


def sealed(text: str, to: str, origin: str, to_check: Sequence[int]) -> bytes:
    body = text.removesuffix("\n}\n" if to == "json" else "\n").encode(errors="replace")
    return body + _seal(body, to, origin, to_check)


def pages_to_check(data: bytes, to: str, origin: str) -> list[int] | None:
    """None if the file was edited, or was not made from this origin."""
    body, opening, rest = data.rpartition(_marks(to)[0])
    to_check = [int(number) for number in re.findall(rb"\d{1,9}", rest)] if opening else []
    return to_check if opening + rest == _seal(body, to, origin, to_check) else None


def _seal(body: bytes, to: str, origin: str, to_check: Sequence[int]) -> bytes:
    remark = f"; check pages {', '.join(map(str, to_check))}" if to_check else ""
    digest = hashlib.sha256(f"{origin}{remark}\0".encode() + body).hexdigest()
    return (digest[:_LETTERS].translate(_AS_LETTERS) + remark).encode().join(_marks(to))


def _marks(to: str) -> tuple[bytes, bytes]:
    return _IN_JSON if to == "json" else _IN_A_COMMENT
