"""Documents in `file` parts. Every address here is that of a server which the test started."""

import base64

import pytest

from foveal import LLM, MediaError, RequestError, SamplingParams, run_batch
from foveal.media.image import open_image
from foveal.media.pages import pages_of
from foveal.media.sources import MediaAccess
from tests.media.documents import PASSWORD, locked_pdf, text_pdf
from tests.server.client import CHAT, GREEDY, data_url, image, question, refusal, said, served
from tests.support.batch import records, request
from tests.support.media_fixtures import card, image_bytes, noise, pdf_bytes
from tests.support.server import media_host

PDF = text_pdf("One", "Two", "Three")
PDF_URL = data_url(PDF, "application/pdf")
SCORED = {"logprobs": True, "max_tokens": 3}


def file(data=PDF_URL, **fields):
    return {"type": "file", "file": {"file_data": data, **fields}}


def reading(**options):
    return {"media_io_kwargs": {"pdf": options}}


def outcome(reply):
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["logprobs"]["content"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("files") / "a.pdf").write_bytes(PDF)
    return path


@pytest.fixture(scope="module")
def drawn(path):
    """An image part for each page."""
    pages = [open_image(page, MediaAccess(any_local_file=True)) for page in pages_of(path)]
    return [image(data_url(image_bytes(page.decode()))) for page in pages]


@pytest.fixture(scope="module")
def guarded(tiny_smolvlm):
    limits = {"max_pages": 2, "max_pixels": 10_000, "max_image_bytes": 20_000}
    with served(tiny_smolvlm, media_limits=limits, limit_mm_per_prompt={"image": 3}) as client:
        yield client
        client.wait_until_idle()


def test_pages_stand_where_their_file_stood(server, drawn):
    expected = outcome(server.ask(question("See", *drawn, image(), "What?", **SCORED)))
    bare, marked = (base64.encodebytes(data).decode() for data in (PDF, b"\xef\xbb\xbf" + PDF))
    for data in (PDF_URL, bare, marked):
        server.forget()
        messages = said("See", file(data, filename="a.pdf"), image(), "What?")
        reply = server.openai.chat.completions.create(
            model="tiny", messages=messages, extra_body=GREEDY, **SCORED
        )
        assert outcome(reply.to_dict()) == expected


def test_pages_are_chosen(server, drawn):
    chosen = server.ask(question(file(), **reading(pages="1,3-"), **SCORED))
    server.forget()
    assert outcome(chosen) == outcome(server.ask(question(drawn[0], drawn[2], **SCORED)))


def test_a_response_takes_a_file_or_its_url(server):
    expected = server.ask(question(file(), "What?"))
    with media_host({"/a.pdf": PDF}) as host:
        for source in ({"file_data": PDF_URL, "filename": "a.pdf"}, {"file_url": f"{host.url}/a.pdf"}):
            parts = [{"type": "input_file", **source}, {"type": "input_text", "text": "What?"}]
            reply = server.openai.responses.create(
                model="tiny", input=said(*parts), max_output_tokens=6, extra_body=GREEDY
            )
            assert reply.output_text == expected["choices"][0]["message"]["content"]
            assert reply.usage.input_tokens == expected["usage"]["prompt_tokens"]


def test_a_tiff_gives_its_pages_and_an_image_itself(server):
    tiff = image_bytes(
        card(60, 40), "TIFF", save_all=True, append_images=[card(30, 50)], compression="tiff_lzw"
    )
    reply = server.ask(question(file(data_url(tiff)), file(data_url(image_bytes(card())))))
    assert [item["source_size"] for item in reply["media"]] == [[60, 40], [30, 50], [96, 64]]


def test_files_are_counted_and_embedded_like_their_pages(server, drawn):
    for route, field, key in [("/tokenize", "messages", "tokens"), ("/v1/embeddings", "input", "data")]:
        wrap = (lambda parts: said(*parts)) if field == "messages" else (lambda parts: {"content": parts})
        ours = server.ask({field: wrap([file()])}, route)[key]
        server.forget()
        assert ours == server.ask({field: wrap(drawn)}, route)[key]


def test_a_password_opens_a_file_and_is_never_repeated(server):
    part = file(data_url(locked_pdf()))
    assert len(server.ask(question(part, **reading(password=PASSWORD)))["media"]) == 1
    for password, words in [(None, "needs a password"), ("7731", "is wrong"), (7731, "must be a string")]:
        message = refusal(server.post(CHAT, json=question(part, **reading(password=password))))["message"]
        assert words in message
        assert "7731" not in message


@pytest.mark.parametrize(
    ("parts", "pages", "words", "param"),
    [
        (
            [file(filename="a.pdf")],
            None,
            "file 'a.pdf': 3 pages exceed the limit of 2 (max_pages); choose",
            "messages",
        ),
        ([file(), file()], "1-2", "has 4 images, but limit_mm_per_prompt is 3", "messages"),
        ([file()], "4-", "it ends at page 3", "media_io_kwargs"),
        ([file()], "two", "as in 1-3,7", "media_io_kwargs"),
        ([file()], [1], 'a string such as "1-3,7"', "media_io_kwargs"),
        ([file(data_url(PDF + bytes(20_000)))], "1", "max_image_bytes", "messages"),
        ([file(data_url(pdf_bytes([card(101, 100)])))], None, "101x100 pixels exceed", "messages"),
        ([file(None, file_id="file-1")], None, "Send the file itself as file_data", "messages"),
        ([file(None)], None, "either file_data or file_url", "messages"),
        ([file(file_url=PDF_URL)], None, "either file_data or file_url", "messages"),
        ([file(7)], None, "a file must be", "messages"),
        ([file(pages="1")], None, "pages is not supported. Send it in media_io_kwargs", "messages"),
        ([file(data_url(b"Dear Sir"))], None, "expected one of PDF, JPEG", "messages"),
        ([file(data_url(PDF[:60]))], None, "cannot read the PDF", "messages"),
        ([image(PDF_URL)], None, 'in a "file" part', "messages"),
        ([image(base64.b64encode(PDF).decode())], None, 'in a "file" part', "messages"),
    ],
)
def test_refusals_say_what_to_do(guarded, parts, pages, words, param):
    error = refusal(guarded.post(CHAT, json=question(*parts, **reading(pages=pages))))
    assert words in error["message"]
    assert error["param"] == param


def test_a_file_reaches_no_more_than_an_image(guarded, path):
    with media_host({"/a.pdf": PDF}) as host:
        for source, words in [
            (path.as_uri(), "local files"),
            (str(path), "local files"),
            (f"{host.url}/a.pdf", "public"),
        ]:
            for part in (file(source), file(None, file_url=source)):
                assert words in refusal(guarded.post(CHAT, json=question(part)))["message"]


def test_python_takes_paths_and_bytes(tiny_smolvlm, path):
    llm, params = LLM(tiny_smolvlm, **reading(pages="2-")), SamplingParams(max_tokens=1)
    chats = [said(file(source)) for source in (path, str(path), PDF, PDF)]
    assert [len(result.media) for result in llm.chat(chats, params)] == [2] * 4
    with pytest.raises(MediaError, match="a file must be"):
        llm.chat(said(file(noise(8, 8))), params)
    with pytest.raises(RequestError, match="Pass it to chat"):
        llm.get_tokenizer().apply_chat_template(chats[0])


def test_a_request_line_takes_a_file(tiny_smolvlm, tmp_path, path):
    bodies = [question(file(), **reading(pages="2-3")), question(file(None, file_url=path.as_uri()))]
    lines = [request(str(index), body) for index, body in enumerate(bodies)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    options = {"allowed_local_media_path": path.parent, **reading(pages="1")}
    list(run_batch(tmp_path / "in.jsonl", tmp_path / "out.jsonl", model=tiny_smolvlm, **options))
    assert [len(record["response"]["body"]["media"]) for record in records(tmp_path / "out.jsonl")] == [2, 1]
