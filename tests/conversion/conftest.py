import io
from functools import partial
from types import SimpleNamespace

import pypdfium2
import pytest

import foveal
from foveal.conversion.folder import Folder
from foveal.documents.page import ReadPage
from foveal.documents.page_reader import PageReader
from foveal.parsers.markup import DocTags


@pytest.fixture
def write_pdf(tmp_path):
    """Saves a PDF that has a page for each text, in its text layer."""

    def write(name, *texts):
        objects = ["<</Type/Catalog/Pages 2 0 R>>", "", "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"]
        for text in texts:
            content = f"BT /F 2 Tf 2 50 Td ({text}) Tj ET"
            objects.append(f"<</Length {len(content)}>>stream\n{content}\nendstream")
            objects.append(
                "<</Type/Page/Parent 2 0 R/MediaBox[0 0 400 100]/Resources<</Font<</F 3 0 R>>>>"
                f"/Contents {len(objects)} 0 R>>"
            )
        kids = " ".join(f"{number} 0 R" for number in range(5, len(objects) + 1, 2))
        objects[1] = f"<</Type/Pages/Kids[{kids}]/Count {len(texts)}>>"
        body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with pypdfium2.PdfDocument(io.BytesIO(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>".encode())) as pdf:
            pdf.save(path)
        return path

    return write


@pytest.fixture
def script(monkeypatch):
    """Has each page read as `script.answer(page)`, in DocTags or as a `ReadPage`, and lists those pages."""
    script = SimpleNamespace(answer=None, calls=[])

    async def read(_, source, number):
        script.calls.append(source)
        answer = script.answer(source)
        if isinstance(answer, ReadPage):
            return answer
        return ReadPage(number, "model", 1111, 277, elements=DocTags().elements(answer), seconds=0.25)

    monkeypatch.setattr(PageReader, "read", read)
    return script


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tiny_docling, out):
    return partial(foveal.convert, output_folder=out, model=tiny_docling)


@pytest.fixture
def after_pages(monkeypatch):
    """Calls `action` once `count` pages have been read and stored."""

    def watch(count, action):
        take, taken = Folder.take, []

        def counted(self, record):
            take(self, record)
            taken.append(record)
            if len(taken) == count:
                action()

        monkeypatch.setattr(Folder, "take", counted)

    return watch
