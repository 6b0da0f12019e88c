import json
import signal
import sys
from functools import partial

import PIL.Image
import pytest

import foveal
from foveal import AsyncLLM, ConfigError, MediaError
from foveal.documents import reader
from foveal.documents.text_layer import share_read
from foveal.media.image import open_image
from foveal.media.pages import pages_of
from foveal.media.sources import MediaAccess
from tests.support.engines import noise
from tests.support.families import save_family
from tests.support.processes import before_call, finished
from tests.support.shared import shared_file

BOX = "<loc_0><loc_0><loc_250><loc_500>"
WORDS = "Alpha beta gamma. Delta epsilon zeta eta theta."


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tiny_docling, out):
    return partial(foveal.convert, output_folder=out, model=tiny_docling)


def numbered(page, _):
    return f"<doctag><text>{BOX}Page {getattr(page, 'number', 'one')}</text></doctag>"


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and ".foveal" not in path.parts
    }


def test_each_format_has_the_chosen_pages_with_their_tables_and_pictures(convert, script, write_pdf, out):
    table = f"<otsl>{BOX}<ched>A<ched>B<nl><fcel>1<ecel><nl></otsl><picture>{BOX}</picture></doctag>"
    script.answer = lambda page, _: numbered(page, _).replace("</doctag>", table * (page.number == 3))
    source = write_pdf("my report.v2.pdf", "Page 1", "Page 2", "Page 3")
    for to in ("md", "html", "json", "doctags"):
        assert convert(source, pages="3,1", to=to) == [
            foveal.ConvertedDocument(source, out / f"my report.v2.{to}")
        ]
    assert len(script.calls) == 2
    link = "my%20report.v2_pictures/page-3-1.png"
    markdown = " ".join((out / "my report.v2.md").read_text().split())
    assert markdown == f"Page 1 Page 3 | A | B | |-----|-----| | 1 | | ![Image]({link})"
    html = (out / "my report.v2.html").read_text()
    assert "<td>1</td>" in html
    assert f'src="{link}"' in html
    document = json.loads((out / "my report.v2.json").read_text())
    assert ([*document["pages"]], document["tables"][0]["prov"][0]["page_no"]) == (["1", "3"], 3)
    assert (out / "my report.v2.doctags").read_text().count("<page_break>") == 1
    with PIL.Image.open(out / document["pictures"][0]["image"]["uri"]) as picture:
        assert picture.width == document["pages"]["3"]["size"]["width"] // 2


def test_no_text_is_lost_for_its_tags(convert, script, write_pdf, out):
    answers = ["<doctag></doctag>", f"<text>{BOX}First of all</text><list_item>{BOX}{WORDS}</list_item>"]
    script.answer = lambda page, _: answers[page.number - 1]
    convert(write_pdf("a.pdf", "", ""))
    assert (out / "a.md").read_text() == f"First of all\n\n{WORDS}\n"


def test_a_bad_file_or_page_costs_only_itself(convert, script, write_pdf, tmp_path, out):
    def answer(page, _):
        if "torn" in str(page) and page.number == 2:
            raise MediaError("it is torn")
        inside_out = "<picture><loc_9><loc_9><loc_1><loc_1></picture>" * ("odd" in str(page))
        return numbered(page, _) + inside_out

    script.answer, folder = answer, write_pdf("in/deep/torn.pdf", "", "", "").parents[1]
    write_pdf("in/odd.pdf", "")
    (folder / "broken.pdf").write_text("%PDF-1.4 and no more")
    (folder / "notes.txt").write_text("Not a document")
    noise().save(folder / "fax.tif", save_all=True, append_images=[noise(seed=1)])
    results = {each.source.name: each for each in convert([folder, tmp_path / "missing.pdf"])}
    assert files_in(out) == {
        "deep/torn.md": b"Page 1\n\nPage 3\n",
        "fax.md": b"Page 1\n\nPage 2\n",
        "odd.md": b"Page 1\n",
    }
    assert [name for name, each in results.items() if each.error] == ["broken.pdf", "missing.pdf"]
    assert results["torn.pdf"].incomplete_pages == {2: "it is left out: it is torn"}
    assert "only its plain text" in results["odd.pdf"].incomplete_pages[1]


def test_nothing_is_overwritten_and_a_folder_may_grow(convert, script, write_pdf, tmp_path, out):
    script.answer, inputs = numbered, [write_pdf("x/a.pdf", "", ""), write_pdf("y/a.pdf", "")]
    noise().save(tmp_path / "x/A.png")
    results = convert([tmp_path / "x", *inputs])
    assert [each.output and each.output.name for each in results] == ["A.png.md", "a.pdf.md", None]
    assert f"would replace that of {inputs[0]}" in results[2].error

    (out / "A.png.md").write_text("My corrections")
    (out / "c.md").write_text("My notes")
    before, script.calls = files_in(out), []
    write_pdf("x/b.pdf", ""), write_pdf("x/c.pdf", "")
    assert ["exists" in (each.error or "") for each in convert(tmp_path / "x")] == [True, False, False, True]
    assert "exists" in convert(tmp_path / "x/b.pdf", dtype="float32")[0].error
    assert "exists" in convert(write_pdf("x/b.pdf", "Changed"))[0].error
    assert (files_in(out), len(script.calls)) == ({**before, "b.md": b"Page 1\n"}, 1)


def test_the_model_goes_on_after_a_cut(convert, script, write_pdf, out):
    start = f"<doctag><code>{BOX}Alpha beta gamma. "
    script.answer = lambda _, so_far: WORDS[18:] + "</code></doctag>" if so_far else start + "- " * 999
    (result,) = convert(write_pdf("a.pdf", WORDS))
    assert (result.looped_pages, result.incomplete_pages, script.calls[1][1]) == ((1,), {}, start + "-\n")
    assert (out / "a.md").read_text() == f"```\nAlpha beta gamma. -\n{WORDS[18:]}\n```\n"
    assert "no text layer" in convert(write_pdf("scan.pdf", ""))[0].incomplete_pages[1]
    assert (out / "scan.md").read_text() == (out / "a.md").read_text()


@pytest.mark.parametrize(
    ("answer", "options", "problem"),
    [
        (lambda _, so_far: "<text>Alpha beta gamma. " * (not so_far) + "§" * 999, {}, "kept looping"),
        (lambda *_: "<text>Alpha beta gamma.</text><code><_unknown_></code>", {}, "left out part"),
        (lambda *_: "<text>Alpha beta gamma." + " " * 99, {"max_tokens": 40}, "limit on tokens"),
    ],
)
def test_an_unfinished_page_is_completed_and_named(
    convert, script, write_pdf, out, caplog, answer, options, problem
):
    script.answer = answer
    with_layer, scan = convert([write_pdf("a.pdf", WORDS), write_pdf("scan.pdf", "")], **options)
    assert (out / "a.md").read_text().replace(" §", "").replace("§", "") == WORDS.replace(
        ". ", ".\n\n"
    ) + "\n"
    assert problem in with_layer.incomplete_pages[1]
    assert "a.pdf, page 1: the " in caplog.text
    assert (out / "scan.md").read_text().startswith("Alpha beta gamma.")
    assert bool(scan.incomplete_pages) == (problem != "left out part")


def test_going_on_reuses_the_prefix_cache(convert, write_pdf, monkeypatch):
    generate, cuts, outputs = AsyncLLM.generate, [5], []

    async def watched(*arguments):
        async for output in generate(*arguments):
            outputs.append(output)
            yield output

    monkeypatch.setattr(AsyncLLM, "generate", watched)
    monkeypatch.setattr(reader, "find_loop", lambda *_: cuts.pop() if cuts else None)
    assert convert(write_pdf("a.pdf", ""), max_tokens=40)[0].looped_pages == (1,)
    assert outputs[0].num_cached_tokens > len(outputs[0].prompt_token_ids) - 32 > 32
    assert outputs[0].media[0].num_encoded_units == 0


def test_only_doctags_need_the_extra(convert, script, write_pdf, tiny_smolvlm, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "foveal.documents.export", None)
    script.answer, source = lambda page, _: f"```markdown\n# {page.number}\n```", write_pdf("a.pdf", "", "")
    convert(source, model=tiny_smolvlm)
    assert files_in(out) == {"a.md": b"# 1\n\n# 2\n"}
    monkeypatch.setattr(reader, "AsyncLLM", None)
    with pytest.raises(ConfigError, match="only to md"):
        convert(source, model=tiny_smolvlm, to="html")
    with pytest.raises(ConfigError, match=r"pip install 'foveal\[documents\]'"):
        convert(source)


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
    status, _, lines = finished(*command, out)
    assert (status, lines[-1]) == (3, f"foveal: {out} has 1 of 1 documents. Pages to check: 4.")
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


@pytest.mark.slow
@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["loops-on-dashes", "loops-on-bullets"])
def test_pages_that_loop_end_with_their_words(name, out):
    source = shared_file(f"documents/{name}.pdf")
    (result,) = foveal.convert(source, out)
    layer = open_image(pages_of(source)[0], MediaAccess(None, True)).text_layer()
    markdown = result.output.read_text()
    assert share_read(markdown, layer) >= 0.9
    assert len(markdown) < 2 * len(layer)


def test_glm_ocr_is_asked_in_its_own_words(tmp_path, write_pdf, monkeypatch):
    asked, chat = [], foveal.AsyncLLM.chat
    monkeypatch.setattr(
        foveal.AsyncLLM,
        "chat",
        lambda llm, turns, params: asked.append(turns[0]["content"][1]["text"]) or chat(llm, turns, params),
    )
    model = save_family(tmp_path / "model", "glm-ocr")
    [result] = foveal.convert(
        write_pdf("a.pdf", "A page"), tmp_path / "out", model=model, max_tokens=4, max_model_len=1024
    )
    assert (asked, result.output.suffix) == (["Text Recognition:"], ".md")
