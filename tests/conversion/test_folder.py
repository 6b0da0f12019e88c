"""The output folder takes any name, shows a document to nobody new, and keeps what is finished."""

import asyncio
import os
import re
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from docling_core.types.doc.document import DoclingDocument

from foveal.conversion import job
from foveal.documents.page import ReadPage
from foveal.documents.page_reader import PageReader
from foveal.documents.pictures import Pictures
from tests.conversion.pages import BOX, files_in, numbered, texts_in
from tests.support.engines import noise


@pytest.fixture(autouse=True)
def _pages_have_a_picture(script):
    script.answer = lambda page: f"{numbered(page)}<picture>{BOX}</picture>"


def test_any_name_is_converted_and_its_pictures_are_found(convert, write_pdf, tmp_path, out):
    stems = [
        "my%20report",
        "Re: offer",
        "é" * 125,
        "é" * 124 + "x",
        os.fsdecode(b"caf\xe9"),
        "(1) #?",
        ".",
    ]
    original = write_pdf("a.pdf", "")
    sources = [shutil.copy(original, tmp_path / f"{stem}.pdf") for stem in stems]
    for to in ("md", "html", "json"):
        results = convert(sources, to=to, report=tmp_path / "report")
        assert [result.error for result in results] == [None] * len(stems)
        for result in results:
            assert result.output.parent == out
            if to == "json":
                picture = DoclingDocument.load_from_json(result.output).pictures[0].image.uri
            else:
                link = re.search(r'(?:\]\(|src=")([^)"]*)', result.output.read_text())[1]
                picture = unquote(urlsplit(link).path)
            assert (out / picture).is_file()
    assert len(files_in(out)) == 4 * len(stems)


@pytest.mark.parametrize(("file", "folder", "expected"), [(0o600, 0o755, 0o600), (0o644, 0o750, 0o640)])
def test_nothing_is_wider_than_its_source(convert, write_pdf, tmp_path, out, request, file, folder, expected):
    before = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(before))
    source = write_pdf("in/a.pdf", "")
    source.chmod(file)
    source.parent.chmod(folder)
    convert(source.parent, report=out / "report")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in out.rglob("*") if path.is_file()]
    assert modes == [expected] * 5
    assert stat.S_IMODE(convert(write_pdf("open.pdf", ""))[0].output.stat().st_mode) == 0o644


def test_a_link_at_the_name_of_a_draft_is_not_followed(convert, write_pdf, tmp_path, out, monkeypatch):
    (notes := tmp_path / "notes").write_text("Mine")
    drafts, rename = [], os.rename
    monkeypatch.setattr(type(out), "rename", lambda draft, file: drafts.append(draft) or rename(draft, file))
    convert(source := write_pdf("a.pdf", ""))
    written = files_in(out)
    for name in written:
        (out / name).unlink()
    for draft in drafts:
        draft.symlink_to(notes)
    convert(source)
    assert len(drafts) == 4
    assert notes.read_text() == "Mine"
    assert files_in(out) == written


@pytest.mark.parametrize("keeps_journals", [True, False])
def test_a_document_keeps_its_name_as_others_come_and_go(
    convert, script, write_pdf, tmp_path, out, keeps_journals
):
    def outputs(*inputs):
        results = convert(inputs)
        if not keeps_journals:
            shutil.rmtree(out / ".foveal")
        return [result.output and result.output.name for result in results]

    book = write_pdf("in/book.pdf", "")
    assert outputs(book) == ["book.md"]
    noise().save(tmp_path / "in/book.png")
    assert outputs(book.parent) == ["book.md", "book.png.md"]
    assert outputs(tmp_path / "in/book.png") == ["book.png.md"]
    assert outputs(write_pdf("other/book.pdf", "Other"), book) == ["book.pdf.md", "book.md"]
    assert len(script.calls) == 3


def test_without_its_journal_a_document_stays_finished_until_it_changes(convert, script, write_pdf, out):
    script.answer = lambda page: ReadPage(page.number, "layer", problems=["a doubt"] * (page.number == 2))
    source = write_pdf("a.pdf", "", "")
    for to in ("md", "html", "json", "doctags"):
        convert(source, to=to)
    shutil.rmtree(out / ".foveal")
    for to in ("md", "html", "json", "doctags"):
        (result,) = convert(source, to=to)
        assert result.error is None
        assert list(result.incomplete_pages) == [2]
    assert len(script.calls) == 2
    assert "a.md exists" in convert(write_pdf("a.pdf", "Changed", ""))[0].error


def test_an_old_picture_is_neither_replaced_nor_shown(convert, write_pdf, out):
    (out / "a_pictures").mkdir(parents=True)
    (out / "a_pictures/page-1-1.png").write_text("Of an earlier version")
    convert(write_pdf("a.pdf", ""))
    assert texts_in(out) == {"a.md": "Page 1 ![Image](a_pictures/page-1-2.png)"}
    assert (out / "a_pictures/page-1-1.png").read_text() == "Of an earlier version"


def test_deleted_pictures_are_saved_again(convert, write_pdf, out):
    convert(source := write_pdf("a.pdf", ""))
    written = files_in(out)
    shutil.rmtree(out / "a_pictures")
    convert(source)
    assert files_in(out) == written


def test_two_runs_share_a_folder(convert, script, write_pdf, after_pages, monkeypatch):
    first, second = write_pdf("a.pdf", "", ""), write_pdf("b.pdf", "")
    is_waiting, other, sleep = Event(), [], time.sleep
    monkeypatch.setattr(job, "time", SimpleNamespace(sleep=lambda _: is_waiting.set() or sleep(0.01)))
    with ThreadPoolExecutor(1) as pool:

        def start_another():
            other.append(pool.submit(convert, [first, second]))
            assert is_waiting.wait(60)

        after_pages(1, start_another)
        results = convert(first) + other[0].result(60)
    assert [result.output.name for result in results] == ["a.md", "a.md", "b.md"]
    assert len(script.calls) == 3


def test_few_pages_are_read_at_once_and_each_one_s_pictures_are_saved_before_the_next(
    convert, write_pdf, out, monkeypatch
):
    read, cut = PageReader.read, Pictures.cut
    reading, at_once, saved = set(), [], []

    async def slowly(reader, source, number):
        reading.add(number)
        at_once.append(len(reading))
        await asyncio.sleep(0.1)
        reading.remove(number)
        return await read(reader, source, number)

    monkeypatch.setattr(PageReader, "read", slowly)
    monkeypatch.setattr(Pictures, "cut", lambda *given: saved.append(len(files_in(out))) or cut(*given))
    convert(write_pdf("a.pdf", *[""] * 24))
    assert max(at_once) <= 16
    assert saved == list(range(24))
