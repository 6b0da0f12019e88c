"""Cuts a page's pictures out, and names their files."""

import io
from pathlib import PurePosixPath
from urllib.parse import quote

import PIL.Image

from foveal.documents.page import ReadPage
from foveal.media.image import Image
from foveal.parsers.elements import Box, Element

_MOST_PAGES = 4  # times its own area that a page's pictures may cover, as a model can repeat a box


class Pictures:
    """Those of one document. They lie in a folder beside it, which is named after it."""

    def __init__(self, name: str) -> None:
        self._folder = PurePosixPath(f"{name}_pictures")
        self._paths: dict[tuple[int, Box | None], PurePosixPath] = {}

    def cut(self, page: ReadPage, image: Image) -> dict[PurePosixPath, bytes]:
        """PNG files by their paths from the document. A page without pictures is not drawn."""
        boxes = dict.fromkeys(each.box for each in page.elements if each.kind == "picture" and each.box)
        if not boxes:
            return {}
        whole, files = PIL.Image.fromarray(image.decode()).rotate(page.turn, expand=True), {}
        room = _MOST_PAGES * whole.width * whole.height
        for place, box in enumerate(boxes, 1):
            sides = (whole.width, whole.height) * 2
            left, top, right, bottom = (
                round(min(max(share, 0), 1) * side) for share, side in zip(box, sides, strict=True)
            )
            if left < right and top < bottom and (area := (right - left) * (bottom - top)) <= room:
                room -= area
                whole.crop((left, top, right, bottom)).save(file := io.BytesIO(), "PNG")
                path = self._paths[page.number, box] = self._folder / f"page-{page.number}-{place}.png"
                files[path] = file.getvalue()
        return files

    def address(self, page: ReadPage, picture: Element) -> str | None:
        """For the writers. Only a picture that has been cut has one."""
        path = self._paths.get((page.number, picture.box))
        return quote(str(path), errors="surrogateescape") if path else None
