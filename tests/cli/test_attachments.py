"""What `ask` and `chat` give a model, whether it runs here or on a server."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from foveal import LLM
from foveal.batch import pdf_options
from foveal.cli import attachments
from foveal.cli.served_model import ServedModel
from foveal.server.listening import listen, url_of
from foveal.utils.notices import access_logger
from tests.media.documents import PASSWORD, locked_pdf, text_pdf, written_pdf
from tests.support.engines import greedy, noise, recorded_layouts, user
from tests.support.qwen import save_qwen_vl
from tests.support.server import serving_here

KEY = "open sesame"


@pytest.fixture(scope="module")
def url(tiny_smolvlm):
    settings = {"api_keys": (KEY,), "max_body_bytes": 2**20}
    # The server shares this process, and so its log would pass for the command's.
    with mock.patch.object(access_logger, "handle"), serving_here(tiny_smolvlm, settings) as (_, address):
        yield address


@pytest.fixture(params=["here", "served"])
def model(request, tiny_smolvlm):
    if request.param == "here":
        return "-m", tiny_smolvlm, "--max-tokens", 6
    return "--url", request.getfixturevalue("url"), "--api-key", KEY, "--max-tokens", 6


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_qwen_vl(tmp_path_factory.mktemp("qwen"), "3")


def given(foveal, *arguments, typed=""):
    """The text and the number of pictures of the last prompt, and the notices."""
    with recorded_layouts() as layouts:
        status, _, err = foveal(*arguments, typed=typed)
    assert status == 0, err
    return layouts[-1].outline.text, len(layouts[-1].items), err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_file_is_read_as_it_was_saved(foveal, tiny_llama, encoding):
    Path("notes.md").write_bytes("The free café\r\nopens.\r\n".encode(encoding))
    text, _, _ = given(foveal, "ask", "notes.md", "When?", "-m", tiny_llama, "--max-tokens", 1)
    assert "notes.md:\nThe free café\nopens.\n\n" in text


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("old.txt", "café".encode("cp1252"), "old.txt: it is not UTF-8 text, at byte 3; save it as UTF-8"),
        ("photo.jpg", b"<html>Not found</html>", "HTML or XML text"),
        ("sheet.xlsx", b"PK\3\4\0\0", "of an unknown format"),
        ("empty.md", b"", "empty"),
    ],
)
def test_other_files_are_refused_before_a_model_loads(foveal, name, data, cause):
    Path(name).write_bytes(data)
    assert cause in foveal("ask", name, "What?", "-m", ".")[2]


def test_a_pdf_gives_what_fits_of_its_pictures_and_its_text(foveal, model):
    Path("a.pdf").write_bytes(text_pdf(*(f"Order {number}" for number in range(1, 25))))
    text, pictures, err = given(foveal, "ask", "a.pdf", "Which?", "--pages", "2-3", *model)
    assert ("Page 2:\nOrder 2\n\n" in text, pictures, "alone" in err) == (True, 2, False)
    text, pictures, err = given(foveal, "chat", "a.pdf", *model, typed="Which?\nWhy?\n")
    assert ("Page 24:\nOrder 24\n\n" in text, pictures, err.count("the text alone")) == (True, 0, 1)

    chosen = "--media-io-kwargs.pdf.content", "images"
    text, pictures, _ = given(foveal, "ask", "a.pdf", "Which?", "--pages", "2", *chosen, *model)
    assert ("Order" in text, pictures) == (False, 1)
    assert "--pages chooses fewer" in foveal("ask", "a.pdf", "Which?", *chosen, *model)[2]

    dense = "BT /F1 5 Tf 6 TL 4 190 Td " + f"({'~^ ' * 20})' " * 28 + "ET"
    Path("b.pdf").write_bytes(written_pdf(dense, size=(420, 200)))
    text, pictures, err = given(foveal, "ask", "b.pdf", "Which?", *model)
    assert ("~^" in text, pictures, "their pictures alone" in err) == (False, 1, True)


def test_a_book_is_refused_without_reading_all_of_it(foveal, model):
    page = "BT /F1 5 Tf 6 TL 4 190 Td " + f"({'a ' * 40})' " * 15 + "ET"
    Path("book.pdf").write_bytes(written_pdf(page, size=(420, 200)))
    with mock.patch.object(attachments, "page_text", wraps=attachments.page_text) as read:
        status, _, err = foveal("ask", *["book.pdf"] * 40, "Which?", *model)
    assert (bool(status), "first 2 pages alone" in err, read.call_count) == (True, True, 2), err


def test_a_text_model_gets_only_text_and_a_document_model_only_pictures(foveal, tiny_llama, tiny_docling):
    Path("a.pdf").write_bytes(text_pdf("Order 1"))
    for folder, expected in ((tiny_llama, (True, 0)), (tiny_docling, (False, 1))):
        text, pictures, _ = given(foveal, "ask", "a.pdf", "Which?", "-m", folder, "--max-tokens", 1)
        assert ("Order 1" in text, pictures) == expected


def test_a_served_document_model_with_an_empty_prompt_gets_only_pictures(foveal, url):
    Path("a.pdf").write_bytes(text_pdf("Order 1"))
    arguments = "ask", "a.pdf", "Which?", "--url", url, "--api-key", KEY, "--max-tokens", 1
    with mock.patch.object(ServedModel, "_card", return_value={"id": "tiny", "document_prompt": ""}):
        text, pictures, _ = given(foveal, *arguments)
    assert ("Order 1" in text, pictures) == (False, 1)


def test_run_batch_gives_a_page_s_text_when_asked(foveal, tiny_smolvlm):
    Path("a.pdf").write_bytes(text_pdf("Order 1"))
    job = "run-batch", "-i", "a.pdf", "--prompt", "Which?", "-m", tiny_smolvlm, "--max-tokens", 1
    assert "Order" not in given(foveal, *job, "-o", "first")[0]
    assert "Order 1" in given(foveal, *job, "-o", "second", "--media-io-kwargs.pdf.content", "both")[0]


def test_ask_holds_its_answer_to_a_schema(foveal, model):
    Path("schema.json").write_text('{"enum": ["y"]}')
    assert foveal("ask", "a photo.PNG", "Is it?", "--json-schema", "schema.json", *model)[:2] == (0, '"y"\n')
    both = "--json-schema", "{}", "--sampling-params", '{"structured_outputs": {"regex": "a"}}'
    assert foveal("ask", "Is it?", *both, *model)[0] == 2


def test_a_server_gives_the_same_answers(foveal, tiny_smolvlm, url, monkeypatch):
    monkeypatch.setenv("FOVEAL_API_KEY", KEY)
    Path("locked.pdf").write_bytes(locked_pdf())
    flags = (
        "--max-tokens",
        6,
        "--system",
        "Be brief.",
        "--password",
        PASSWORD,
        "--media-io-kwargs.video.end",
        1,
    )
    for arguments, typed in (
        (("ask", "a photo.PNG", "clip.dat", "locked.pdf", "What?", *flags), ""),
        (("chat", "a photo.PNG", *flags), "One\n" + "~" * 2000 + "\nTwo\n"),
    ):
        here = foveal(*arguments, "-m", tiny_smolvlm, typed=typed)
        assert (here[0], "cut off by --max-tokens" in here[2]) == (0, True)
        assert foveal(*arguments, "--url", f"{url}/v1/", typed=typed) == here


def test_what_goes_wrong_with_a_server_is_one_line(foveal, url, monkeypatch):
    monkeypatch.delenv("FOVEAL_API_KEY", raising=False)
    noise(800, 800).save("large.bmp")
    with listen("127.0.0.1", 0) as listener:
        closed = url_of(listener)
    known = "--url", url, "--api-key", KEY
    for arguments, cause in (
        (("--url", url), "needs one of its keys"),
        (("--url", url, "--api-key", "a\nb"), "a header cannot hold"),
        (("--url", "localhost:8000"), "takes an http or https URL"),
        (("--url", closed), "`foveal serve MODEL` starts a server"),
        (("--url", f"{url}/elsewhere", "--api-key", KEY), "/elsewhere"),
        ((*known, "-m", "other"), "serves tiny, and not other"),
        ((*known, "--dtype", "float32"), "--dtype cannot go with --url"),
        ((*known, "--mm-processor-kwargs.owl", 1), "'owl'"),
        ((*known, "large.bmp"), "accepts 1,048,576 (--max-body-bytes)"),
    ):
        status, out, err = foveal("ask", *arguments, "What?")
        assert (bool(status), out, err.count("\n"), cause in err) == (True, "", 1, True), err


def test_asking_a_server_needs_no_torch(url, tmp_path):
    noise().save(photo := tmp_path / "photo.png")
    script = "import sys; from foveal.cli.commands import run; sys.exit(run() or 'torch' in sys.modules)"
    arguments = "ask", photo, "What?", "--url", url, "--api-key", KEY, "--max-tokens", "1"
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)


def test_the_commands_keep_a_picture_within_a_limit(foveal, qwen, monkeypatch):
    def tokens(*arguments):
        with recorded_layouts() as layouts:
            status, _, err = foveal(*arguments, "--max-tokens", 1)
        assert status == 0, err
        return layouts[-1].items[0].plan.slots[0].rows, "is scaled down from 300 tokens to " in err

    assert pdf_options.IMAGE_TOKENS == 4096
    monkeypatch.setattr(pdf_options, "IMAGE_TOKENS", 108)
    noise(640, 480).save("large.png")
    ask, job = (
        ("ask", "large.png", "What?"),
        ("run-batch", "-i", "large*.png", "--prompt", "What?", "-m", qwen),
    )
    assert tokens(*ask, "-m", qwen) == (108, True)
    assert tokens(*ask, "-m", qwen, "--mm-processor-kwargs.max_pixels", 10**6) == (300, False)
    assert tokens(*ask, "-m", qwen, "--media-io-kwargs.image.default_max_tokens", 300) == (300, False)
    assert LLM(qwen).chat(user(noise(640, 480), "What?"), greedy(1))[0].media[0].size == (640, 480)
    with serving_here(qwen) as (_, address):
        assert tokens(*ask, "--url", address)[0] == 108
    shutil.copy("large.png", "large2.png")
    assert tokens(*job, "-o", "out")[0] == 108

    def resumed():
        Path("out").write_text(Path("out").read_text().splitlines(keepends=True)[0])
        return tokens(*job, "-o", "out")[0]

    assert resumed() == 108
    # A job from before the limit goes on as it began.
    state = json.loads(Path("out.state").read_text())
    del state["settings"]["image_tokens"]
    Path("out.state").write_text(json.dumps(state))
    assert resumed() == 300
