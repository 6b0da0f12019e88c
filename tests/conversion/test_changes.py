"""Files that are edited, moved or removed while documents are converted."""

import shutil
from functools import partial

import pytest

import foveal
from foveal import ConfigError
from foveal.conversion import job


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tiny_docling, out, script):
    script.answer = lambda page, _: f"<text>Page {page.number}</text>"
    return partial(foveal.convert, output_folder=out, model=tiny_docling, to="doctags")


def after_pages(monkeypatch, count, action):
    take, taken = job._Job.take, []

    def counted(self, record):
        take(self, record)
        taken.append(record)
        if len(taken) == count:
            action()

    monkeypatch.setattr(job._Job, "take", counted)


def test_a_journal_that_is_saved_over_stops_the_job_which_then_resumes(convert, write_pdf, out, monkeypatch):
    def save_by_rename():
        (journal,) = out.glob(".foveal/*.jsonl")
        shutil.copy(journal, out / "draft").replace(journal)

    after_pages(monkeypatch, 1, save_by_rename)
    with pytest.raises(ConfigError, match="changed, replaced or removed"):
        convert(source := write_pdf("a.pdf", "", "", ""))
    assert convert(source)[0].output.read_text().count("Page") == 3


def test_a_document_that_has_gone_is_not_reported_as_written(convert, write_pdf, out, monkeypatch):
    after_pages(monkeypatch, 1, (out / "a.doctags").unlink)
    (result,) = convert(source := write_pdf("a.pdf", ""))
    assert (result.output, "moved or removed" in result.error) == (None, True)
    assert convert(source)[0].output.exists()


@pytest.mark.parametrize("is_edited", [True, False], ids=["edited", "removed"])
def test_a_source_that_changes_fails_alone_and_keeps_its_finished_pages(
    convert, script, write_pdf, out, monkeypatch, is_edited
):
    source = write_pdf("a.pdf", "", "", "")
    original, take, kept = source.read_bytes(), job._Job.take, []

    def changing(self, record):
        take(self, record)
        if record["custom_id"].startswith("a.pdf") and not kept:
            kept.append(record)
            write_pdf("a.pdf", "Other", "", "") if is_edited else source.unlink()

    monkeypatch.setattr(job._Job, "take", changing)
    changed, other = convert([source, write_pdf("b.pdf", "")])
    assert ("changed or was removed" in changed.error, other.error) == (True, None)
    assert not (out / "a.doctags").exists()
    source.write_bytes(original)
    script.calls.clear()
    assert convert(source)[0].output.read_text().count("Page") == 3
    assert len(script.calls) == 2
