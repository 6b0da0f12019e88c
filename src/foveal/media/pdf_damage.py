"""Finds what pdfium would leave out of a page without a word. qpdf reads the file for that, in a child."""

import io
import warnings
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO

import pikepdf

from foveal.errors import MediaError
from foveal.media.blobs import Blob, Window, read_at
from foveal.media.errors import excerpt
from foveal.media.pdfium import MAX_DOCUMENTS, Key

_OPERATORS = (
    "b B b* B* BDC BI BMC BT BX c cm CS cs d d0 d1 Do DP EI EMC ET EX f F f* G g gs h i ID j J K k l m M MP "
    "n q Q re RG rg ri s S SC sc SCN scn sh T* Tc Td TD Tf Tj TJ TL Tm Tr Ts Tw Tz v w W W* y ' \""
)
_KNOWN = {word.encode() for word in [*_OPERATORS.split(), "INLINE IMAGE"]}
_MOST_UNKNOWN = 0.2  # of a stream's operators, as some programs write a few, such as "nan"
_MAX_BYTES_LISTED = 2**20  # each operator of a longer stream would cost too much as a Python object
_NO_CHECKSUM = "output may still be valid"  # qpdf says that of a whole stream too
_BLOCK_BYTES = 2**14  # which inflate to at most 17 MB
_DECODED = pikepdf.StreamDecodeLevel.specialized
_MAX_FILES_NAMED = 3
_FAILURES = (pikepdf.PdfError, pikepdf.PasswordError, LookupError, RuntimeError, TypeError, ValueError)


def doubts(blob: Blob, key: Key, number: int) -> tuple[str, ...]:
    """Raises MediaError for a portfolio that has no page but its cover."""
    document = _parsed.pop(key, None) or _Document(blob.size, key.password)
    with blob.open() as document.file:
        found = document.doubts(number)
    document.file, _parsed[key] = None, document
    while len(_parsed) > MAX_DOCUMENTS:
        _parsed.popitem(last=False)
    return found


class _Document:
    """Reads from the file that is open for its present use."""

    def __init__(self, size: int, password: str | None) -> None:
        self.file: BinaryIO | None = None
        self._size, self._password = size, password
        self._whole: dict[tuple[int, int], bool] = {}  # by stream, as pages share fonts and pictures
        self._doubts: dict[int, tuple[str, ...]] = {}  # by page, as each is opened several times

    def doubts(self, number: int) -> tuple[str, ...]:
        if number not in self._doubts:
            self._doubts[number] = tuple(self._examine(number))
        return self._doubts[number]

    def _examine(self, number: int) -> Iterator[str]:
        files: list[str] = []
        parts = "structure"  # unless qpdf can read what pdfium could
        with suppress(*_FAILURES):
            if (pdf := self._pdf) is not None:
                if "/Collection" in pdf.Root:
                    files = [file.filename for file in pdf.attachments.values()]
                parts = ", ".join(sorted(set(self._damaged_parts(pdf, number))))
        if files and pdf is not None and len(pdf.pages) == 1:
            raise MediaError(_portfolio(files))
        if files:
            yield _portfolio(files)
        if parts:
            yield f"the PDF is damaged ({parts}), so the page may lack something; get another copy"

    @cached_property
    def _pdf(self) -> pikepdf.Pdf | None:
        stream = io.BufferedReader(Window(self._read_at, self._size))
        for password in dict.fromkeys([self._password or "", ""]):
            # It warns of a password that is not needed.
            with suppress(*_FAILURES), warnings.catch_warnings(action="ignore"):
                return pikepdf.open(stream, password=password)
        return None

    def _read_at(self, offset: int, count: int) -> bytes:
        return read_at(self.file, offset, count) if self.file else b""

    def _damaged_parts(self, pdf: pikepdf.Pdf, number: int) -> Iterator[str]:
        """Of the page, and of all that it draws."""
        page = pdf.pages[number - 1].obj
        looks = (_entry(annotation, "/AP", "/N") for annotation in _listed(page.get("/Annots")))
        owners = [page, *(look for look in looks if isinstance(look, pikepdf.Stream))]
        pending, seen = [(owner, owner.get("/Resources")) for owner in owners], set()
        while pending:
            owner, resources = pending.pop()
            names = self._names_used(pdf, owner)
            if names is None or any(each is None for each in _parts(owner, "/Resources")):
                yield "content"
            fonts = [name for operator, name in names or () if operator == b"Tf"]
            if not all(map(self._is_whole, _font_streams(_entry(resources, "/Font"), fonts))):
                yield "a font"
            for name in (name for operator, name in names or () if operator == b"Do"):
                if _entry(part := _entry(resources, "/XObject", name), "/Subtype") != "/Form":
                    if not all(map(self._is_whole, [part, *_streams(part, "/SMask", "/Mask")])):
                        yield "a picture"
                elif part.objgen not in seen:
                    seen.add(part.objgen)
                    pending.append((part, part.get("/Resources", resources)))

    def _names_used(self, pdf: pikepdf.Pdf, owner: Any) -> set[tuple[bytes, pikepdf.Name]] | None:
        """The fonts and objects that a page or a form uses. None if its content is damaged."""
        streams = [owner] if isinstance(owner, pikepdf.Stream) else _parts(owner, "/Contents")
        if not all(map(self._is_whole, streams)):
            return None
        try:
            is_long = sum(len(stream.read_bytes(_DECODED)) for stream in streams) > _MAX_BYTES_LISTED
            pdf.get_warnings()  # Those so far are of flaws that both readers mend, such as a wrong length.
            with warnings.catch_warnings(record=True, action="always") as leftovers:
                steps = pikepdf.parse_content_stream(owner, "Do Tf" if is_long else "")
        except pikepdf.PdfError:
            return None
        operators = [step.operator.unparse() for step in steps]
        is_garbled = sum(each not in _KNOWN for each in operators) > _MOST_UNKNOWN * len(operators)
        if is_garbled or leftovers or any(_NO_CHECKSUM not in each for each in pdf.get_warnings()):
            return None
        return {
            (operator, operand)
            for operator, step in zip(operators, steps, strict=True)
            if operator in (b"Do", b"Tf")
            for operand in step.operands
            if isinstance(operand, pikepdf.Name)
        }

    def _is_whole(self, stream: Any) -> bool:
        if not isinstance(stream, pikepdf.Stream):
            return False
        if stream.objgen not in self._whole:
            [first, *_] = [*_listed(stream.get("/Filter")), None]
            check = {"/FlateDecode": _inflates, "/DCTDecode": _has_jpeg_end}.get(str(first))
            self._whole[stream.objgen] = not check or check(stream.read_raw_bytes())
        return self._whole[stream.objgen]


_parsed: OrderedDict[Key, _Document] = OrderedDict()


def _portfolio(files: list[str]) -> str:
    """A viewer shows a portfolio's files, and its pages are only a cover."""
    names = ", ".join(excerpt(name, 60) for name in files[:_MAX_FILES_NAMED])
    more = f" and {len(files) - _MAX_FILES_NAMED:,} more" * (len(files) > _MAX_FILES_NAMED)
    return (
        f"the PDF is a portfolio, and its files ({names}{more}) are not read; "
        "save each from a viewer, or with pdfdetach -saveall"
    )


def _font_streams(fonts: Any, names: list[pikepdf.Name]) -> Iterator[Any]:
    """With None for each part that the file has lost."""
    for font in _parts(fonts, *names):
        for face in [font, *_parts(font, "/DescendantFonts")]:
            descriptors = _parts(face, "/FontDescriptor")
            if not all(isinstance(each, pikepdf.Dictionary) for each in [face, *descriptors]):
                yield None
            yield from _streams(face, "/CIDToGIDMap", "/Encoding")
            for descriptor in descriptors:
                yield from _parts(descriptor, "/FontFile", "/FontFile2", "/FontFile3")


def _parts(owner: Any, *keys: str | pikepdf.Name) -> list[Any]:
    """Arrays are spread, and a lost object is None. Only `items` tells that from a key that is not there."""
    entries = owner.items() if isinstance(owner, pikepdf.Dictionary | pikepdf.Stream) else ()
    wanted = set(keys)
    values = [value for key, value in entries if key in wanted]
    return [part for value in values for part in ([None] if value is None else _listed(value))]


def _streams(owner: Any, *keys: str) -> list[pikepdf.Stream]:
    return [value for key in keys if isinstance(value := _entry(owner, key), pikepdf.Stream)]


def _entry(value: Any, *keys: str | pikepdf.Name) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, pikepdf.Dictionary | pikepdf.Stream) else None
    return value


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, pikepdf.Array) else [value]


def _inflates(data: bytes) -> bool:
    """To its end, with the right checksum or with none, as some programs leave that out."""
    inflater, checksum = zlib.decompressobj(), zlib.adler32(b"")
    try:
        for start in range(0, len(data), _BLOCK_BYTES):
            checksum = zlib.adler32(inflater.decompress(data[start : start + _BLOCK_BYTES]), checksum)
            if inflater.eof:
                return True
        inflater.decompress(checksum.to_bytes(4))
    except zlib.error:
        return not data.strip()
    return inflater.eof or not data.strip()


def _has_jpeg_end(data: bytes) -> bool:
    return data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda") > 0
