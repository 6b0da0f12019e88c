import json
import signal
import sys
from functools import partial

import PIL.Image
import pypdfium2
import pytest
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument

import foveal
from foveal import ConfigError, MediaError, RequestError
from foveal.conversion import job
from foveal.documents.page import ReadPage
from foveal.documents.page_reader import PageReader
from foveal.parsers.elements import Box, Element, Span
from tests.conversion.pages import BOX, files_in, numbered, texts_in
from tests.support.elements import element, text
from tests.support.engines import noise
from tests.support.families import save_family
from tests.support.processes import before_call, finished
from tests.support.shared import shared_file

WORDS = "Alpha beta gamma. Delta epsilon zeta eta theta."


def test_each_format_has_the_chosen_pages_with_their_tables_and_pictures(convert, script, write_pdf, out):
    table = f"<otsl>{BOX}<ched>A<ched>B<nl><fcel>1<ecel><nl></otsl><picture>{BOX}</picture>"
    script.answer = lambda page: numbered(page) + table * (page.number == 3)
    source = write_pdf("my report.v2.pdf", "Page 1", "Page 2", "Page 3")
    for to in ("md", "html", "json", "doctags") * 2:
        assert convert(source, pages="3,1", to=to) == [
            foveal.ConvertedDocument(source, out / f"my report.v2.{to}")
        ]
    assert len(script.calls) == 2
    link = "my%20report.v2_pictures/page-3-1.png"
    texts = texts_in(out)
    assert texts["my report.v2.md"] == f"Page 1 Page 3 | A | B | | --- | --- | | 1 | | ![Image]({link})"
    assert "<td>1</td>" in texts["my report.v2.html"]
    assert f'src="{link}"' in texts["my report.v2.html"]
    document = DoclingDocument.load_from_json(out / "my report.v2.json")
    assert list(document.pages) == [1, 3]
    assert document.tables[0].prov[0].page_no == 3
    with PIL.Image.open(out / document.pictures[0].image.uri) as picture:
        assert picture.width == round(document.pages[3].size.width / 2)
    tags = DocTagsDocument.from_multipage_doctags_and_images(out / "my report.v2.doctags", None)
    assert [each.text for each in DoclingDocument.load_from_doctags(tags).texts] == ["Page 1", "Page 3"]


def test_a_page_keeps_all_its_fields_through_the_journal(convert, script, write_pdf, out):
    spans = [Span("<script>x"), Span("3", script="super"), Span(" "), Span("old", is_struck=True)]
    link = Span(" here", link="https://example.org/a")
    elements = [Element("text", Box(0.1, 0.3, 0.9, 0.4), [*spans, link], source="layer", font_size=9.5)]
    script.answer = lambda _: ReadPage(1, "layer", 10, 10, 90, elements, ["one", "two"], True, 2)
    (result,) = convert(write_pdf("a.pdf", ""))
    assert result.incomplete_pages == {1: "one; two"}
    assert result.looped_pages == (1,)
    assert texts_in(out)["a.md"] == (
        "&lt;script>x$^{3}$ ~~old~~ [here](https://example.org/a) *[Part of page 1 may be missing.]*"
    )


def test_a_bad_file_or_page_costs_only_itself(convert, script, write_pdf, tmp_path, out, caplog):
    def answer(page):
        if "torn" in page.path.name and page.number == 2:
            raise MediaError("it is torn")
        return numbered(page) + "<picture><loc_9><loc_9><loc_9><loc_1></picture>" * ("odd" in page.path.name)

    script.answer, folder = answer, write_pdf("in/deep/torn.pdf", "", "", "").parents[1]
    write_pdf("in/odd.pdf", "")
    (folder / "broken.pdf").write_text("%PDF-1.4 and no more")
    (folder / "notes.txt").write_text("Not a document")
    noise().save(folder / "fax.tif", save_all=True, append_images=[noise(seed=1)])
    inputs = [folder, tmp_path / "missing.pdf"]
    results = {each.source.name: each for each in convert(inputs, report=tmp_path / "new/report")}
    assert texts_in(out) == {
        "deep/torn.md": "Page 1 *[Page 2 is missing: it could not be read.]* Page 3",
        "fax.md": "Page 1 Page 2",
        "odd.md": "Page 1",
    }
    assert [name for name, each in results.items() if each.error] == ["broken.pdf", "missing.pdf"]
    assert results["torn.pdf"].incomplete_pages == {2: "it is left out: it is torn"}
    assert "torn.pdf, page 2: it is left out: it is torn." in caplog.text

    lines = [json.loads(line) for line in (tmp_path / "new/report").read_text().splitlines()]
    report = {(line["file"].rpartition("/")[2], line["page"]): line for line in lines}
    assert len(report) == len(lines) == 8
    assert report["fax.tif", 2] == {
        "file": str(folder / "fax.tif"),
        "page": 2,
        "output": str(out / "fax.md"),
        "source": "model",
        "problems": [],
        "notes": [],
        "seconds": 0.25,
    }
    assert report["torn.pdf", 2]["source"] == "failed"
    assert report["broken.pdf", None]["problems"] == [results["broken.pdf"].error]

    script.answer = numbered
    assert convert(folder / "deep/torn.pdf", output_folder=out / "deep")[0].incomplete_pages
    (out / "deep/torn.md").unlink()
    script.calls.clear()
    assert not any(each.incomplete_pages for each in convert(inputs, report=tmp_path / "new/report"))
    assert [page.number for page in script.calls] == [2]


def test_a_note_on_a_page_names_its_file(convert, script, tmp_path, caplog):
    script.answer = numbered
    with pypdfium2.PdfDocument.new() as pdf:
        for side in (5000, 500, 5000):
            pdf.new_page(side, side)
        pdf.save(tmp_path / "poster.pdf")
    convert(tmp_path / "poster.pdf")
    assert f"{tmp_path / 'poster.pdf'}, pages 1, 3: the page is large" in caplog.text


def test_nothing_is_overwritten_and_a_folder_may_grow(convert, script, write_pdf, tmp_path, out):
    script.answer, inputs = numbered, [write_pdf("x/a.pdf", "", ""), write_pdf("y/a.pdf", "")]
    noise().save(tmp_path / "x/A.png")
    results = convert([tmp_path / "x", *inputs])
    assert [each.output and each.output.name for each in results] == ["A.png.md", "a.pdf.md", None]
    assert f"would replace that of {inputs[0]}" in results[2].error

    (out / "A.png.md").write_text((out / "A.png.md").read_text().replace("Page", "Leaf"))
    (out / "c.md").write_text("My notes")
    before, script.calls = files_in(out), []
    write_pdf("x/b.pdf", "", ""), write_pdf("x/c.pdf", "")
    assert ["exists" in (each.error or "") for each in convert(tmp_path / "x")] == [True, False, False, True]
    before["b.md"] = (out / "b.md").read_bytes()
    for change in {"dtype": "float32"}, {"pages": "1"}, {"headers": "keep"}, {"text_source": "model"}:
        assert "exists" in convert(tmp_path / "x/b.pdf", **change)[0].error
    assert "exists" in convert(write_pdf("x/b.pdf", "Changed", ""))[0].error
    with pytest.raises(ConfigError, match="is no report"):
        convert(inputs, report=out / "c.md")
    assert files_in(out) == before
    assert len(script.calls) == 2


def test_headers_are_chosen_in_writing_and_the_text_source_in_reading(
    convert, script, write_pdf, out, monkeypatch
):
    start, sources = PageReader.__init__, []
    monkeypatch.setattr(
        PageReader, "__init__", lambda *given: sources.append(given[2].text_source) or start(*given)
    )
    elements = [element("page_header", "Draft", 0.02), text("Body", 0.5), element("page_footer", "7", 0.95)]
    script.answer, source = lambda _: ReadPage(1, "layer", elements=elements), write_pdf("a.pdf", "")
    for headers, expected in {"auto": "Draft Body", "keep": "Draft Body 7", "drop": "Body"}.items():
        convert(source, headers=headers)
        assert texts_in(out) == {"a.md": expected}
        (out / "a.md").unlink()
    convert(source, text_source="model")
    assert sources == ["auto", "model"]


@pytest.mark.parametrize("option", ["to", "headers", "text_source", "report"])
def test_a_wrong_option_is_refused_before_any_work(convert, option):
    with pytest.raises(RequestError, match=option):
        convert("missing.pdf", **{option: True})


def test_only_json_needs_the_extra(convert, script, write_pdf, tiny_smolvlm, monkeypatch):
    monkeypatch.setitem(sys.modules, "foveal.documents.writers.docling", None)
    script.answer, source = numbered, write_pdf("a.pdf", "")
    assert convert(source, model=tiny_smolvlm, to="html")[0].output
    with pytest.raises(ConfigError, match=r"pip install 'foveal\[documents\]'"):
        convert(source, to="json")


def test_the_time_left_is_from_the_pages_that_this_run_reads(convert, script, write_pdf, monkeypatch):
    script.answer, sources = numbered, [write_pdf("a.pdf", "", ""), write_pdf("b.pdf", "", "", "")]
    convert(sources[1])
    progress, bars = job.progress, []
    monkeypatch.setattr(job, "progress", lambda *a, **k: bars.append(progress(*a, **k)) or bars[-1])
    convert(sources)
    assert (bars[0].initial, bars[0].n, bars[0].total) == (3, 5, 5)


def test_a_password_opens_a_pdf_and_is_not_kept(convert, script, out, caplog):
    script.answer, source = numbered, shared_file("documents/password.pdf")
    assert "needs a password" in convert(source)[0].error
    assert "password is wrong" in convert(source, password="notthepassword")[0].error
    assert convert(source, password="openpassword")[0].output
    assert convert(source, media_io_kwargs={"pdf": {"password": "openpassword"}})[0].output
    kept = caplog.text + "".join(path.read_text() for path in out.rglob("*.*") if path.is_file())
    assert "openpassword" not in kept
    assert "notthepassword" not in kept


def test_a_killed_command_resumes(write_pdf, tiny_smolvlm, tmp_path, out):
    source = write_pdf("a.pdf", *(f"{WORDS} {page}" for page in range(4)))
    command = ("convert", source, "-m", tiny_smolvlm, "--max-tokens", 4, "-o")
    kill = partial(before_call, "foveal.batch.journal.Journal.append", 3, partial(signal.raise_signal, 9))
    assert finished(*command, out, first=kill)[0] == -9
    (journal,) = out.glob(".foveal/*.jsonl")
    done = journal.read_text()
    assert (done.count("\n"), files_in(out)) == (2, {})
    status, report, lines = finished(*command, out, "--report", "-")
    pages = [json.loads(line) for line in report.splitlines()]
    assert [page["page"] for page in pages] == [1, 2, 3, 4]
    assert "foveal: Resuming after 2 of 4 pages." in lines
    assert status == (3 if any(page["problems"] for page in pages) else 0)
    assert lines[-1].startswith(f"foveal: {out} has 1 of 1 documents.")
    assert journal.read_text().startswith(done)
    foveal.convert(source, tmp_path / "whole", model=tiny_smolvlm, max_tokens=4)
    assert files_in(out) == files_in(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
def test_replicas_write_the_same_files(write_pdf, tiny_smolvlm, tmp_path, out):
    sources = [write_pdf(f"{name}.pdf", f"{name} one", f"{name} two") for name in "ab"]
    foveal.convert(sources, out, model=tiny_smolvlm, max_tokens=6, data_parallel_size=2)
    foveal.convert(sources, tmp_path / "alone", model=tiny_smolvlm, max_tokens=6)
    assert files_in(out) == files_in(tmp_path / "alone") != {}


def test_glm_ocr_is_asked_in_its_own_words(tmp_path, write_pdf, out):
    model = save_family(tmp_path / "model", "glm-ocr")
    [result] = foveal.convert(
        write_pdf("a.pdf", "A page"), out, model=model, max_tokens=4, max_model_len=1024
    )
    [state] = out.glob(".foveal/*.state")
    assert result.output.is_file()
    assert json.loads(state.read_text())["settings"]["prompt"] == "Text Recognition:"
