"""Writes pages that have been read as one document, and reports on each."""

from collections.abc import Sequence
from typing import Any, Literal

from foveal.documents.blocks import PictureAddress, tidied
from foveal.documents.joins import joined
from foveal.documents.margins import Headers, with_headers
from foveal.documents.outline import set_heading_levels, set_list_levels
from foveal.documents.page import ReadPage
from foveal.documents.writers import doctags, html, markdown
from foveal.errors import ConfigError

Format = Literal["md", "html", "json", "doctags"]


def write(
    pages: Sequence[ReadPage], to: Format, *, name: str, headers: Headers = "auto", picture: PictureAddress
) -> str:
    """`picture` saves or embeds a picture, and gives its URL or None. The pages are left as they are."""
    check_format(to)
    # These two formats label headers, so that a program can leave them out.
    pages = with_headers([tidied(page) for page in pages], "keep" if to in ("json", "doctags") else headers)
    set_heading_levels(pages)
    set_list_levels(pages)
    if to == "doctags":
        return doctags.write(pages)
    blocks = joined(pages)
    if to == "md":
        return markdown.write(blocks, picture)
    if to == "html":
        return html.write(blocks, name, picture)
    from foveal.documents.writers import docling

    return docling.write(blocks, name, picture)


def check_format(to: Format) -> None:
    """Refuses a format whose library is not installed."""
    if to == "json":
        try:
            import foveal.documents.writers.docling  # noqa: F401
        except ImportError as error:
            raise ConfigError("Writing json needs docling-core: pip install 'foveal[documents]'.") from error


def report(page: ReadPage) -> dict[str, Any]:
    return {
        "number": page.number,
        "source": page.source,
        "problems": list(page.problems),
        "seconds": round(page.seconds, 3),
    }
