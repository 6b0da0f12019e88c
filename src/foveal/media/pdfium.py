"""The one place where pdfium is given input, which is always in a child process with one thread at work.

It keeps the last few documents parsed, and no file open.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from typing import Any, BinaryIO, NamedTuple, TypeVar

import pypdfium2
from pypdfium2 import raw

from foveal.errors import MediaError
from foveal.media.blobs import Blob
from foveal.media.errors import blaming_input

MAX_DOCUMENTS = 4
_MAX_BYTES_READ = 32 * 2**20  # pdfium keeps what it reads for a page, until the document is closed
_MOST_PARSES = 4
_Result = TypeVar("_Result")


class Key(NamedTuple):
    version: Hashable  # of the blob
    password: str | None


def page_count(blob: Blob, key: Key) -> int:
    with blaming_input("cannot read the PDF"), _open_document(blob, key) as document:
        return len(document)


def on_page(
    blob: Blob, key: Key, number: int, function: Callable[..., _Result], *arguments: object
) -> _Result:
    with (
        blaming_input(f"cannot read page {number} of the PDF"),
        _open_document(blob, key) as document,
        closing(document[number - 1]) as page,
    ):
        return function(page, *arguments)


class _Reader:
    """Reads from the file that is open for the present use of its document."""

    file: BinaryIO | None = None
    bytes_read = 0
    most_bytes = 0  # after which its document is closed

    def readinto(self, buffer: Any) -> int:
        self.bytes_read += len(buffer)
        return self.file.readinto(buffer) if self.file else 0  # type: ignore[attr-defined]

    def seek(self, position: int, whence: int = 0) -> int:
        return self.file.seek(position, whence) if self.file else 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


_parsed: OrderedDict[Key, tuple[pypdfium2.PdfDocument, _Reader]] = OrderedDict()


@contextmanager
def _open_document(blob: Blob, key: Key) -> Iterator[pypdfium2.PdfDocument]:
    """Parsing a book again for each of its pages would take time as the square of its length."""
    document, reader = _parsed.pop(key, None) or (None, _Reader())
    failure, is_unchanged = None, False  # or else it may hold pieces of two versions
    try:
        with blob.open() as reader.file:
            if document is None:
                document = _parse(reader, key.password)
                # To mend a wrong table of objects, pdfium reads the whole file, and keeps none of it.
                reader.most_bytes = reader.bytes_read + max(
                    _MAX_BYTES_READ, reader.bytes_read // _MOST_PARSES
                )
            try:
                yield document
            except Exception as error:
                failure = error
        is_unchanged = True
    finally:
        reader.file = None
        if is_unchanged and reader.bytes_read <= reader.most_bytes:
            _parsed[key] = document, reader
        elif document is not None:
            document.close()
        while len(_parsed) > MAX_DOCUMENTS:
            _parsed.popitem(last=False)[1][0].close()
    if failure:
        raise failure


def _parse(reader: _Reader, password: str | None) -> pypdfium2.PdfDocument:
    try:
        document = pypdfium2.PdfDocument(reader, password)
    except pypdfium2.PdfiumError as error:
        if error.err_code != raw.FPDF_ERR_PASSWORD:
            raise
        if not password:
            raise MediaError("the PDF needs a password") from None
        try:  # One that only restricts printing or copying opens with none, but not with another file's.
            return _parse(reader, None)
        except MediaError:
            raise MediaError("the PDF's password is wrong") from None
    # Or filled-in fields would be blank. `init_forms` skips pages that were split off from their form.
    config = raw.FPDF_FORMFILLINFO(version=2)
    document.formenv = pypdfium2.PdfFormEnv(raw.FPDFDOC_InitFormFillEnvironment(document, config), config)
    return document
