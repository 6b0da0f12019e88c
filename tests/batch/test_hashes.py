"""A row belongs to the bytes that were read, however small the edit and however large the file."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from foveal.batch import answerer
from foveal.batch.fingerprints import MANY_BLOCKS, file_fingerprint, stamp_of
from foveal.batch.media_files import MediaFiles
from foveal.batch.request_file import RequestFile
from tests.media.documents import large_invoice, written_pdf
from tests.server.client import question
from tests.support.batch import records, request

ASK = {"prompt": "Read.", "max_tokens": 2}
STORED_TIME = 10**18


def save(path, data, time=STORED_TIME):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    os.utime(path, ns=(time, time))


def names(rows):
    return sorted(row["custom_id"] for row in rows)


@pytest.mark.parametrize("time", [STORED_TIME + 1, STORED_TIME], ids=["saved", "with its time set back"])
@pytest.mark.parametrize("is_named_by_a_line", [False, True])
def test_one_edited_digit_in_a_large_pdf_is_noticed(job, tmp_path, time, is_named_by_a_line):
    save(path := tmp_path / "in/a.pdf", large_invoice())
    source, options = path.parent, ASK
    if is_named_by_a_line:
        body = question({"type": "file", "file": {"file_data": path.as_uri()}})
        (source := tmp_path / "in.jsonl").write_text(request("a", body))
        options = {"allowed_local_media_path": path.parent}
    assert [row["error"] for row in job(source, **options)] == [None]
    save(path, large_invoice(), time)
    assert list(job(source, **options)) == []
    samples = file_fingerprint(path, MANY_BLOCKS)
    save(path, large_invoice("9000"), time)
    assert file_fingerprint(path, MANY_BLOCKS) == samples
    assert [row["error"] for row in job(source, **options)] == [None]


@pytest.mark.parametrize("is_named_by_a_line", [False, True])
def test_an_edit_during_a_row_is_noticed_even_with_the_time_set_back(tmp_path, is_named_by_a_line):
    save(path := tmp_path / "a.pdf", first := written_pdf())
    body = question({"type": "file", "file": {"file_data": path.as_uri()}})
    (lines := tmp_path / "in.jsonl").write_text(request("a", body))
    with closing(RequestFile(lines, tmp_path) if is_named_by_a_line else MediaFiles(path)) as source:
        source.survey()
        for data, is_spoilt in [(first, False), (first.replace(b"5521", b"9521"), True)]:
            [row], stamp = source.rows(lambda _: False), stamp_of(path)
            while stamp_of(path) == stamp:
                save(path, data)
            assert bool(source.checked(row.answered({}))["error"]) == is_spoilt


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_job_of_version_2_still_resumes(job, tmp_path, tiny_smolvlm, monkeypatch, is_edited):
    """Never regenerate these files. Their model is only fingerprinted, and the tiny one answers for it."""
    folder = shutil.copytree(Path(__file__).with_name("version_2"), tmp_path / "job")
    load = answerer.Service.__init__
    monkeypatch.setattr(answerer.Service, "__init__", lambda s, _, *a, **o: load(s, tiny_smolvlm, *a, **o))
    save(folder / "in/empty.png", b"")
    save(folder / "in/large.pdf", large_invoice("9000" if is_edited else "1000"), STORED_TIME + is_edited)
    save(folder / "in/small.pdf", written_pdf(size=(400, 100)), STORED_TIME + 1)  # as if it were copied
    save(folder / "in/undone.pdf", written_pdf(size=(400, 100)))
    output, model = folder / "in.out", Path(__file__).with_name("version_1") / "model"
    empty, large, small = records(output)

    added = names(job(folder / "in", output, model=model, **ASK))
    assert added == ["large.pdf#page=1"] * is_edited + ["undone.pdf#page=1"]
    assert records(output)[::2] == [empty, small]
    assert (records(output)[1] == large) != is_edited
    assert list(job(folder / "in", output, model=model, **ASK)) == []
