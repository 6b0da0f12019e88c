"""A `file` part, which stands for the images or the text of its pages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foveal.errors import Place, RequestError
from foveal.media.errors import excerpt
from foveal.media.pages import page_ranges
from foveal.options import checks

PDF_OPTIONS = frozenset({"pages", "password", "content"})
PDF_CONTENTS = ("images", "text", "both")
_SOURCES = ("file_data", "file_url")


@dataclass(frozen=True)
class File:
    source: object
    filename: str | None  # for errors only

    @property
    def place(self) -> Place:
        return Place(f"file {excerpt(self.filename, 80)!r}" if self.filename else "file")


def take_file(fields: dict[str, Any]) -> File:
    """Takes a file's own fields out of those of its part."""
    if "file_id" in fields:
        raise RequestError(
            "file_id is not supported, as no files are stored. Send the file itself as file_data, "
            "in a data: URL, or its address as file_url."
        )
    sources = [fields.pop(name) for name in _SOURCES if name in fields]
    if len(sources) != 1:
        raise RequestError("A file part needs either file_data or file_url.")
    fields.pop("format", None)  # LiteLLM's media type; the content tells it
    filename = fields.pop("filename", None)
    return File(sources[0], None if filename is None else checks.text("a file's filename", filename))


def check_pdf_options(options: Mapping[str, Any]) -> None:
    if (pages := options.get("pages")) is not None:
        if not isinstance(pages, str):
            checks.refuse("media_io_kwargs.pdf.pages", 'a string such as "1-3,7"', pages)
        page_ranges(pages)
    if (content := options.get("content")) not in (None, *PDF_CONTENTS):
        checks.refuse("media_io_kwargs.pdf.content", "images, text or both", content)
    password = options.get("password")  # which no message may show
    if password is not None and not (isinstance(password, str) and _is_unicode(password)):
        name = "media_io_kwargs.pdf.password"
        raise RequestError(f"{name} must be a string of {checks.UNICODE}.", name)


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
