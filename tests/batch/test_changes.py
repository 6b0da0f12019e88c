"""Files that are edited, moved or removed during a run, or between two."""

import os
import shutil
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

from foveal import ConfigError
from foveal.batch.answerer import Answerer
from foveal.batch.journal import Journal
from foveal.batch.rows import CHANGED
from tests.server.client import image, question
from tests.support.batch import answer, answers, lines_in, records, request, save_requests
from tests.support.engines import noise
from tests.support.media_fixtures import pdf_bytes

ASK = {"prompt": "What?", "max_tokens": 4, "max_num_seqs": 1}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for seed, name in enumerate("acde"):
        noise(seed=seed).save(folder / f"{name}.bmp")
    (folder / "b.pdf").write_bytes(pdf_bytes([noise(seed=7), noise(seed=8)]))
    return folder


def save_by_rename(path):
    shutil.copy(path, draft := path.with_name("draft"))
    return lambda: draft.replace(path)


def save_in_place(path):
    content = path.read_bytes()
    return lambda: path.write_bytes(content)


def failures(output):
    return {row["custom_id"]: row["error"]["message"] for row in records(output) if row["error"]}


def names(rows):
    return sorted(row["custom_id"] for row in rows)


@pytest.mark.parametrize("rows_later", [1, 3], ids=["midway", "after the last row"])
@pytest.mark.parametrize("edit", [save_by_rename, save_in_place, lambda path: path.unlink])
def test_an_output_that_is_saved_over_stops_the_job_which_then_resumes(
    job, output, tmp_path, edit, rows_later
):
    running = job(source := save_requests(tmp_path / "in.jsonl", 4))
    next(running)
    save = edit(output)
    list(islice(running, rows_later))
    save()
    with pytest.raises(ConfigError, match="changed, replaced or removed while the job was writing it"):
        list(running)
    assert lines_in(output) <= 1
    list(job(source))
    assert [name for name, _ in answers(output)] == ["r0", "r1", "r2", "r3"]


def test_a_job_that_wrote_nothing_removes_no_file_but_its_own(output):
    journal = Journal(output)
    output.with_name("draft").write_text("My notes")
    output.with_name("draft").replace(output)
    journal.close()
    assert output.read_text() == "My notes"


def test_a_request_file_may_move_or_be_replaced_under_its_job(job, output, tmp_path, caplog):
    running = job(source := save_requests(tmp_path / "in.jsonl", 20), max_num_seqs=1)
    next(running)
    moved = source.rename(tmp_path / "moved.jsonl")
    assert len(list(running)) == 19
    with pytest.raises(ConfigError, match="is not a regular file"):
        list(job(source))
    assert list(job(moved)) == []

    output.unlink()
    running = job(moved, max_num_seqs=1)
    next(running)
    save_requests(source, 1).replace(moved)
    assert len(list(running)) == 19
    assert "was replaced. This job answers the lines that it had before" in caplog.text


def test_a_line_fails_or_runs_again_when_its_picture_changes(job, output, folder, tmp_path, monkeypatch):
    noise().save(outside := tmp_path / "outside.bmp")
    pictures = {path.stem: path for path in [*sorted(folder.glob("*.bmp")), outside]}
    lines = [request(name, question(image(path.as_uri()))) for name, path in pictures.items()]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    read, run = Answerer._request, partial(job, source, allowed_local_media_path=folder)

    def changing(answerer, row):
        if row.custom_id == "a":
            noise(seed=9).save(pictures["a"])
        return read(answerer, row)

    with monkeypatch.context() as patch:
        patch.setattr(Answerer, "_request", changing)
        list(run())
    assert (sorted(failures(output)), failures(output)["a"]) == (["a", "outside"], CHANGED)
    before = records(output)
    assert "input_files" not in before[-1]
    noise(seed=9).save(pictures["c"])
    pictures["d"].unlink()
    pictures["e"].touch()
    assert names(run()) == ["a", "c"]
    first, second, *rest = records(output)
    assert (answer(first), rest) == (answer(second), before[2:])


def test_a_file_that_changes_under_a_job_fails_and_runs_again(job, output, folder, tmp_path, monkeypatch):
    request = Answerer._request

    def changing(answerer, row):
        if row.custom_id == "a.bmp":
            noise(seed=9).save(folder / "a.bmp")
            (folder / "c.bmp").unlink()
        return request(answerer, row)

    with monkeypatch.context() as patch:
        patch.setattr(Answerer, "_request", changing)
        list(job(folder, **ASK))
    assert failures(output) == dict.fromkeys(
        ["a.bmp", "c.bmp"], "the file changed or was removed while the job was running"
    )
    assert names(job(folder, **ASK)) == ["a.bmp"]
    (alone,) = job(folder / "a.bmp", tmp_path / "alone", **ASK)
    assert records(output)[0]["response"]["body"]["choices"] == alone["response"]["body"]["choices"]


def test_a_job_resumes_after_files_have_changed_come_and_gone(job, output, folder, tmp_path):
    list(job(folder, **ASK))
    *kept, _ = records(output)
    output.write_text("".join(line for line in output.read_text().splitlines(True) if '"e.bmp"' not in line))
    (folder / "a.bmp").rename(folder / "0.bmp")
    (folder / "e.bmp").unlink()
    (folder / "b.pdf").write_bytes(pdf_bytes([noise(seed=seed) for seed in (5, 6, 7)]))
    pages = [f"b.pdf#page={page}" for page in (1, 2, 3)]
    assert names(job(folder, **ASK)) == ["0.bmp", *pages, "e.bmp"]
    assert failures(output) == {"e.bmp": "the file is no longer there"}
    rows = records(output)
    assert [row["custom_id"] for row in rows] == ["a.bmp", "c.bmp", "d.bmp", "e.bmp", "0.bmp", *pages]
    assert rows[:3] == [kept[0], *kept[3:]]
    assert list(job(folder, **ASK)) == []
    fresh = {
        row["custom_id"]: row["response"]["body"]["choices"] for row in job(folder, tmp_path / "new", **ASK)
    }
    assert all(row["response"]["body"]["choices"] == fresh[row["custom_id"]] for row in rows[4:])

    # The rows' numbers no longer follow from the first files, were they to come back.
    Path(f"{output}.state.files").unlink()
    (folder / "0.bmp").rename(folder / "a.bmp")
    noise(seed=3).save(folder / "e.bmp")
    (folder / "b.pdf").write_bytes(pdf_bytes([noise(seed=7), noise(seed=8)]))
    with pytest.raises(ConfigError, match="Cannot resume"):
        list(job(folder, **ASK))


def test_one_changed_pixel_is_noticed_and_a_copy_is_not_taken_for_a_change(job, output, folder, tmp_path):
    list(job(folder, **ASK))
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    with (copy / "c.bmp").open("r+b") as file:
        os.pwrite(file.fileno(), b"\1\2\3", 5000)  # between the blocks that the survey reads
    assert names(job(copy, **ASK)) == ["c.bmp"]
    assert len(answers(output)) == 6


def test_another_folder_with_the_same_names_replaces_no_row(job, output, folder):
    next(job(folder, **ASK))
    before = output.read_bytes()
    for seed, name in enumerate("acd", 10):
        noise(seed=seed).save(folder / f"{name}.bmp")
    with pytest.raises(ConfigError, match="most of the input's files differ"):
        list(job(folder, **ASK))
    with Path(f"{output}.state.files").open("a") as file:
        file.write("[]\n")
    with pytest.raises(ConfigError, match=r"state\.files is damaged"):
        list(job(folder, **ASK))
    assert output.read_bytes() == before


def test_a_job_that_was_stored_without_a_list_resumes_if_unchanged_and_gains_one(job, output, folder):
    list(islice(job(folder, **ASK), 2))
    Path(f"{output}.state.files").unlink()
    (folder / "e.bmp").rename(aside := folder.with_name("aside"))
    with pytest.raises(ConfigError, match="had 6 rows and now has 5"):
        list(job(folder, **ASK))
    aside.rename(folder / "e.bmp")
    assert len(list(job(folder, **ASK))) == 4
    noise(seed=9).save(folder / "e.bmp")
    assert names(job(folder, **ASK)) == ["e.bmp"]
