"""A conversion's folder that an earlier release left half done."""

import shutil
from pathlib import Path

import foveal
from foveal.documents.reader import PageReader


def test_a_conversion_of_the_first_release_resumes(script, tiny_docling, tmp_path, monkeypatch):
    """Never regenerate these files. Their model is only fingerprinted, and the tiny one answers for it."""
    folder = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "job")
    start = PageReader.__init__
    monkeypatch.setattr(
        PageReader, "__init__", lambda r, reading, *_: start(r, reading, None, tiny_docling, {})
    )
    script.answer = lambda page, _: f"<doctag><text>New page {page.number}</text></doctag>"
    finished = (folder / "out/whole.md").read_bytes()

    documents = foveal.convert(folder / "in", folder / "out", model=folder / "model")
    assert [document.error for document in documents] == [None, None]
    assert [page.number for page, _ in script.calls] == [3]
    assert (folder / "out/whole.md").read_bytes() == finished
    assert (folder / "out/half.md").read_text() == "Old page 1\n\nOld page 2\n\nNew page 3\n"
