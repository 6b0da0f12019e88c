"""The page's plain files, and the routes that only it uses."""

from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from foveal.server.protocol.wire import Refusal
from foveal.server.routes.render import pages, text

router = APIRouter(include_in_schema=False)
router.routes.extend([*pages.router.routes, *text.router.routes])

_FOLDER = Path(__file__).resolve().parents[1] / "page"
# Stated, since with `nosniff` a system's wrong guess would stop a script.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".png": "image/png",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob: data:; "
        "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
def index() -> Response:
    return page_file("index.html")


@router.api_route("/page/{name}", methods=["GET", "HEAD"])
def page_file(name: str) -> Response:
    """The name is looked up in the folder's listing, and never becomes part of a path."""
    for file in _FOLDER.glob("*"):
        if file.name == name and file.suffix in _TYPES:
            return FileResponse(file, headers=_HEADERS, media_type=_TYPES[file.suffix])
    raise Refusal(404, "The page has no such file.")
