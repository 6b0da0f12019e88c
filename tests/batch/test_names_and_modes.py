"""Any name that the file system takes, and no wider permissions than the input's."""

import errno
import os
from itertools import islice
from pathlib import Path

import pytest
from click.testing import CliRunner

from foveal import ConfigError
from foveal.cli.run_batch import run_batch
from foveal.utils.files import Readers, no_wider_than
from tests.server.client import image, question
from tests.support.batch import answers, request, save_requests
from tests.support.engines import noise
from tests.support.media_fixtures import pdf_bytes

ASK = {"prompt": "What?", "max_tokens": 1}
NAMES = ["my%20report", "Re: offer", "n" * 240, os.fsdecode(b"caf\xe9"), "data:x", "a#page=1", "[1] *\n"]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    noise().save(tmp_path / "in/a.png")
    noise().save(tmp_path / "in/sub/b.png")
    return tmp_path / "in"


def modes(output):
    return {path.stat().st_mode & 0o777 for path in output.parent.glob("out*")}


def test_files_and_outputs_may_have_any_name(job, tmp_path):
    (folder := tmp_path / "Scans [2024]").mkdir()
    for name in NAMES:
        noise().save(folder / f"{name}.png")
        (folder / f"{name}.pdf").write_bytes(pdf_bytes([noise()]))
    output, twin = (tmp_path / ("é" * 127 + end) for end in "ab")
    assert len(list(islice(job(folder / "*", output, **ASK), 3))) == 3
    assert len(list(job(folder / "Re: offer.png", twin, **ASK))) == 1
    assert len(list(job(folder / "*", output, **ASK))) == 2 * len(NAMES) - 3
    expected = {name + end for name in NAMES for end in (".png", ".pdf#page=1")}
    assert {name for name, _ in answers(output)} == expected


def test_a_tilde_that_names_no_user_is_part_of_a_name(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise().save("~draft.png")
    list(job("~draft.png", "~draft.jsonl", **ASK))
    assert [name for name, _ in answers(tmp_path / "~draft.jsonl")] == ["~draft.png"]


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [("a.png", 0o444, 0o644), ("a.png", 0o640, 0o640), ("sub/b.png", 0o600, 0o600), ("sub", 0o700, 0o600)],
)
def test_the_output_is_no_wider_than_any_source(job, output, folder, name, mode, expected):
    (folder / name).chmod(mode)
    next(job(folder, **ASK))
    assert modes(output) == {expected}


def test_a_private_file_of_requests_or_one_that_it_names_makes_the_output_private(job, output, folder):
    (source := save_requests(folder / "in.jsonl", 1)).chmod(0o600)
    list(job(source))
    assert modes(output) == {0o600}
    output.unlink()
    source.chmod(0o644)
    (folder / "a.png").chmod(0o600)
    source.write_text(request("a", question(image((folder / "a.png").as_uri()))))
    list(job(source, allowed_local_media_path=folder))
    assert (len(answers(output)), modes(output)) == (1, {0o600})


def test_a_private_file_that_is_added_later_makes_the_output_private(job, output, folder):
    list(job(folder, **ASK))
    noise().save(folder / "c.png")
    (folder / "c.png").chmod(0o600)
    list(job(folder, **ASK))
    assert (len(answers(output)), modes(output)) == (3, {0o600})


def test_another_group_gets_no_rights_from_the_sources(output):
    output.touch()
    assert no_wider_than([Readers(output.stat().st_gid + 1, others=False)], output.stat()) == 0o600


def test_a_link_at_a_drafts_name_is_not_followed(job, output, folder, tmp_path):
    (notes := tmp_path / "notes").write_text("Mine")
    for suffix in (".state", ".state.files"):
        output.with_name(f".{output.name}{suffix}.foveal-draft").symlink_to(notes)
    assert len(list(job(folder, **ASK))) == 2
    assert (notes.read_text(), list(tmp_path.glob(".*"))) == ("Mine", [])


@pytest.fixture
def lock(monkeypatch):
    """Permissions would not keep root out."""

    def lock(folder):
        def guarded(function, is_barred):
            def call(path, *arguments, **options):
                if not isinstance(path, int) and is_barred(Path(path)):
                    raise PermissionError(errno.EACCES, "Permission denied")
                return function(path, *arguments, **options)

            return call

        monkeypatch.setattr(os, "scandir", guarded(os.scandir, lambda path: path == folder))
        monkeypatch.setattr(os, "stat", guarded(os.stat, lambda path: folder in path.parents))

    return lock


@pytest.mark.parametrize("pattern", ["", "**/*.png", "*/b.png"])
def test_a_folder_that_cannot_be_listed_gives_status_3_until_it_can(
    output, folder, tiny_smolvlm, lock, monkeypatch, caplog, pattern
):
    (folder / "open").mkdir()
    noise().save(folder / "open/b.png")
    flags = ["-i", folder / pattern, "-o", output, "--model", tiny_smolvlm, "--prompt", "What?"]
    flags = [*map(str, flags), "--max-tokens", "1"]
    lock(folder / "sub")
    assert CliRunner().invoke(run_batch, flags).exit_code == 3
    assert caplog.text.count(f"The files in {folder / 'sub'} are left out: the folder cannot be listed") == 1
    monkeypatch.undo()
    assert CliRunner().invoke(run_batch, flags).exit_code == 0
    assert answers(output)[-1][0] == "sub/b.png"


def test_an_input_that_cannot_be_listed_is_refused_with_the_cause(job, folder, lock, caplog):
    lock(folder)
    with pytest.raises(ConfigError):
        list(job(folder, **ASK))
    assert "cannot be listed (Permission denied)" in caplog.text
