"""Files that are edited, moved or removed while documents are converted."""

import shutil
from functools import partial

import pytest

from foveal import ConfigError
from tests.conversion.pages import numbered


@pytest.fixture
def convert(convert, script):
    script.answer = numbered
    return partial(convert, to="doctags")


def test_a_journal_that_is_saved_over_stops_the_job_which_then_resumes(convert, write_pdf, out, after_pages):
    def save_by_rename():
        (journal,) = out.glob(".foveal/*.jsonl")
        shutil.copy(journal, out / "draft").replace(journal)

    after_pages(1, save_by_rename)
    with pytest.raises(ConfigError, match="changed, replaced or removed"):
        convert(source := write_pdf("a.pdf", "", "", ""))
    assert convert(source)[0].output.read_text().count("Page") == 3


def test_a_document_that_has_gone_is_not_reported_as_written(convert, write_pdf, out, after_pages):
    after_pages(1, (out / "a.doctags").unlink)
    (result,) = convert(source := write_pdf("a.pdf", ""))
    assert (result.output, "moved or removed" in result.error) == (None, True)
    assert convert(source)[0].output.exists()


@pytest.mark.parametrize("is_edited", [True, False], ids=["edited", "removed"])
def test_a_source_that_changes_fails_alone_and_keeps_its_finished_pages(
    convert, script, write_pdf, out, after_pages, is_edited
):
    source = write_pdf("a.pdf", "", "", "")
    original = source.read_bytes()
    after_pages(1, partial(write_pdf, "a.pdf", "Other", "", "") if is_edited else source.unlink)
    changed, other = convert([source, write_pdf("b.pdf", "")], max_num_seqs=1)
    assert ("changed or was removed" in changed.error, other.error) == (True, None)
    assert not (out / "a.doctags").exists()
    source.write_bytes(original)
    script.calls.clear()
    assert convert(source)[0].output.read_text().count("Page") == 3
    assert len(script.calls) == 2
