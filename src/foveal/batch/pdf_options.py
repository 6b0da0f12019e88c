"""A command's pages, password and limit on images. Like the engine's own, they go in `media_io_kwargs`."""

from collections.abc import Mapping
from typing import Any

from foveal.errors import ConfigError, MediaError
from foveal.media.image import DEFAULT_MAX_TOKENS
from foveal.media.pages import Page, chosen_pages
from foveal.options import checks
from foveal.prompt.files import check_pdf_options

IMAGE_TOKENS = 4096  # as in llama.cpp; Qwen would take a 12-megapixel photo as 12,000


def with_pdf_options(options: Mapping[str, Any], **flags: str | None) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value is not None}
    kwargs = checks.mapping("media_io_kwargs", options.get("media_io_kwargs"))
    pdf = checks.mapping("media_io_kwargs.pdf", kwargs.get("pdf"))
    if twice := given.keys() & pdf.keys():
        raise ConfigError(f"{min(twice)} is given both by itself and in media_io_kwargs.")
    check_pdf_options(pdf := {**pdf, **given})
    return {**options, "media_io_kwargs": {**kwargs, "pdf": pdf}} if given else dict(options)


def with_image_limit(options: Mapping[str, Any]) -> dict[str, Any]:
    kwargs = checks.mapping("media_io_kwargs", options.get("media_io_kwargs"))
    image = {DEFAULT_MAX_TOKENS: IMAGE_TOKENS, **checks.mapping("media_io_kwargs.image", kwargs.get("image"))}
    return {**options, "media_io_kwargs": {**kwargs, "image": image}}


def pdf_options(options: Mapping[str, Any]) -> Mapping[str, Any]:
    return (options.get("media_io_kwargs") or {}).get("pdf") or {}


def pages_and_password(options: Mapping[str, Any]) -> tuple[str | None, str | None]:
    pdf = pdf_options(options)
    return pdf.get("pages"), pdf.get("password")


def choose(pages: list[Page], selection: str | None) -> list[Page]:
    if not (numbers := chosen_pages(selection, len(pages))):
        raise MediaError(f"it ends at page {len(pages)}, so it has none of the pages {selection}")
    return [pages[number - 1] for number in numbers]
