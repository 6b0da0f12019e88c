"""A result belongs to all of a document's bytes, and no document is passed over in silence."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import foveal
from foveal import MediaError
from foveal.conversion.inputs import Document
from tests.media.documents import large_invoice

STORED = Path(__file__).with_name("stored")


def test_one_edited_digit_in_a_large_pdf_is_read(script, tiny_docling, tmp_path):
    for total in ("1000", "9000"):
        script.answer = lambda *_, total=total: f"<doctag><text>Total {total}</text></doctag>"
        (tmp_path / "a.pdf").write_bytes(large_invoice(total))
        [result] = foveal.convert(tmp_path / "a.pdf", tmp_path / "out", model=tiny_docling)
        assert f"Total {total}" in result.output.read_text()
        result.output.unlink()


def test_a_large_pdf_that_the_first_release_converted_stays_finished_until_it_is_edited(script, tmp_path):
    """Never regenerate these files."""
    (source := tmp_path / "large.pdf").write_bytes(large_invoice())
    folder = shutil.copytree(STORED / "large", tmp_path / "out")
    [result] = foveal.convert(source, folder, model=STORED / "model")
    assert "large.md exists" in result.error  # It was saved since, and may have been edited.
    for time in (10**9, 4 * 10**9):
        os.utime(source, (time, time))
        [result] = foveal.convert(source, folder, model=STORED / "model")
        assert (result.error, result.output.read_text(), script.calls) == (None, "Total 1000\n", [])
    source.write_bytes(large_invoice("9000"))
    [result] = foveal.convert(source, folder, model=STORED / "model")
    assert "large.md exists" in result.error


def test_an_edit_with_the_time_set_back_is_a_change_and_new_permissions_are_none(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(b"1000")
    document, status = Document(path, Path("a")), path.stat()
    document.digest(lambda digest: tmp_path / digest)
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.chmod(0o600)
    document.check_unchanged()
    changed = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == changed:
        path.write_bytes(b"9000")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(MediaError, match="it changed"):
        document.check_unchanged()


def test_a_folder_that_cannot_be_listed_fails_alone(script, write_pdf, tiny_docling, tmp_path, monkeypatch):
    def scandir(path, scandir=os.scandir):
        if path == tmp_path / "in/a":
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    write_pdf("in/a.pdf", "One")
    write_pdf("in/a/b.pdf", "Two")
    script.answer = lambda *_: "<doctag><text>One</text></doctag>"
    monkeypatch.setattr(os, "scandir", scandir)
    written, locked = foveal.convert(tmp_path / "in", tmp_path / "out", model=tiny_docling)
    assert written.output == tmp_path / "out/a.md"
    assert (locked.source.name, locked.error) == ("a", "the folder cannot be listed (Permission denied)")
