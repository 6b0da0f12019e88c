"""Inputs that no cache has seen, and that are the same for every engine."""

import io
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageOps

from foveal.bench.page import as_picture, drawn_pdf

# Each is one token in the usual vocabularies.
_WORDS = ("cloud", "forest", "harbor", "light", "number", "orange", "road", "silver", "summer", "village")
_REQUESTS = (
    "Write a story about a child and the word {}.",
    "Write a long letter to a friend, in which you mention the word {}.",
    "Write an essay for a school magazine with the title: The {}.",
)


class Inputs:
    def __init__(
        self, seed: int, photo: Path | None, photo_size: tuple[int, int], pdf: Path | None = None
    ) -> None:
        self._random = random.Random(seed)
        self._photo, self._photo_size, self._pdf = photo, photo_size, pdf

    def words(self, count: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=count))

    def requests(self, count: int) -> list[str]:
        """Different ones, whose answers are ordinary prose."""
        return self._random.sample([form.format(word) for form in _REQUESTS for word in _WORDS], count)

    def photo(self) -> bytes:
        return _encoded(self._picture(self._photo_size), "JPEG")

    def screenshots(self) -> tuple[bytes, bytes]:
        """A page, and the same page with a few words typed into one tile."""
        page = PIL.Image.new("RGB", (2048, 1536), "white")
        pen = PIL.ImageDraw.Draw(page)
        for top in range(0, page.height, 48):
            pen.text((8, top), self.words(50), "black", font_size=18)
        before = _encoded(page, "PNG")
        pen.text((700, 745), self.words(3), "red", font_size=18)
        return before, _encoded(page, "PNG")

    @contextmanager
    def page(self) -> Iterator[tuple[Path, bytes]]:
        """A PDF, and a picture of its first page."""
        with NamedTemporaryFile(suffix=".pdf", buffering=0) as file:
            file.write(drawn_pdf())
            pdf = self._pdf or Path(file.name)
            yield pdf, as_picture(pdf, self._random.getrandbits(24))

    def frames(self, count: int) -> Sequence[bytes]:
        return [_encoded(self._picture((640, 360)), "JPEG") for _ in range(count)]

    def _picture(self, size: tuple[int, int]) -> PIL.Image.Image:
        noise = np.random.default_rng(self._random.getrandbits(32))
        if self._photo is None:
            blots = PIL.Image.fromarray(noise.integers(0, 256, (size[1] // 16, size[0] // 16, 3), np.uint8))
            return blots.resize(size, PIL.Image.Resampling.BICUBIC)
        with PIL.Image.open(self._photo) as photo:
            return PIL.ImageOps.fit(photo.convert("RGB"), size, bleed=noise.uniform(0, 0.2))


def _encoded(picture: PIL.Image.Image, kind: str) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, quality=90)
    return file.getvalue()
