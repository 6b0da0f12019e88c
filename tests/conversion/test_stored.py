"""A conversion's folder that an earlier release left half done."""

import json
import shutil
from pathlib import Path

import pytest

import foveal
from foveal.conversion.worker import PageWorker
from tests.conversion.pages import texts_in


@pytest.fixture
def folder(script, tiny_docling, tmp_path, monkeypatch):
    """Never regenerate these files. Their model is only fingerprinted, and the tiny one answers for it."""
    start = PageWorker.__init__
    monkeypatch.setattr(
        PageWorker, "__init__", lambda w, reading, *_: start(w, reading, None, tiny_docling, {})
    )
    script.answer = lambda page: f"<doctag><text>New page {page.number}</text></doctag>"
    return shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "job")


def errors(folder, **options):
    documents = foveal.convert(folder / "in", folder / "out", model=folder / "model", **options)
    return [document.error for document in documents]


def test_a_conversion_of_the_first_release_resumes(folder, script):
    finished = (folder / "out/whole.md").read_bytes()
    assert errors(folder) == errors(folder) == errors(folder, to="json") == [None, None]
    assert [page.number for page in script.calls] == [3]
    assert (folder / "out/whole.md").read_bytes() == finished
    assert texts_in(folder / "out")["half.md"] == "Old page 1 Old page 2 New page 3"
    assert json.loads((folder / "out/whole.json").read_text())["pages"]["1"]["size"]["width"] > 0


def test_a_file_with_other_text_does_not_pass_for_its_output(folder):
    (folder / "out/whole.md").write_text("My notes")
    assert "whole.md exists" in errors(folder)[1]
