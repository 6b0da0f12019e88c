"""The one place where pdfium is given input. It keeps the last few documents parsed, and no file open."""

import atexit
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pypdfium2
from pypdfium2 import raw

from foveal.errors import MediaError
from foveal.media.blobs import Blob
from foveal.media.cancellation import check_cancelled

_LOCK = threading.Lock()  # no two threads may be in pdfium at once, even for different documents
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)
_MAX_DOCUMENTS = 4
_MAX_BYTES_READ = 32 * 2**20  # pdfium keeps what it reads of a document, until that is closed


class _Reader:
    """Reads from the file that is open for the present use of its document."""

    file: BinaryIO | None = None
    bytes_read = 0

    def readinto(self, buffer: Any) -> int:
        self.bytes_read += len(buffer)
        return self.file.readinto(buffer) if self.file else 0  # type: ignore[attr-defined]

    def seek(self, position: int, whence: int = 0) -> int:
        return self.file.seek(position, whence) if self.file else 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


_parsed: OrderedDict[Hashable, tuple[pypdfium2.PdfDocument, _Reader]] = OrderedDict()


@contextmanager
def open_document(blob: Blob, password: str | None) -> Iterator[pypdfium2.PdfDocument]:
    """Close all that you open of it inside, where the collector would do so on any thread.

    Parsing a book again for each of its pages would take time as the square of its length.
    """
    key = blob.version(), password
    with _locked():
        document, reader = _parsed.pop(key, None) or (None, _Reader())
        is_sound = False  # after a failure it may hold pieces of a file that has changed
        try:
            with blob.open() as reader.file:
                if document is None:
                    document = _parse(reader, password)
                yield document
            is_sound = True
        finally:
            reader.file = None
            if is_sound and reader.bytes_read <= _MAX_BYTES_READ:
                _parsed[key] = document, reader
            elif document is not None:
                document.close()
            _keep_at_most(_MAX_DOCUMENTS)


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


@contextmanager
def _locked() -> Iterator[None]:
    check_cancelled()
    while not _LOCK.acquire(timeout=0.1):
        check_cancelled()
    try:
        yield
    finally:
        _LOCK.release()


def _keep_at_most(count: int) -> None:
    while len(_parsed) > count:
        _parsed.popitem(last=False)[1][0].close()


@atexit.register
def _close_all() -> None:
    with _LOCK:
        _keep_at_most(0)
