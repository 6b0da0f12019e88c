"""The routes that the page uses to show Markdown, DocTags and a PDF's pages."""

import base64
import io
import sys
from unittest import mock

import httpx
import PIL.Image
import pytest

from foveal.errors import RequestError
from foveal.media.cancellation import is_cancelled
from foveal.server.routes.render import markdown
from foveal.server.routes.render.markdown import to_html
from tests.media.documents import text_pdf
from tests.page.browser import KEY
from tests.server.client import refusal, served


@pytest.fixture(scope="module")
def client(url):
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as client:
        yield client


def data_url(data):
    return f"data:application/pdf;base64,{base64.b64encode(data).decode()}"


def size_of(page):
    return PIL.Image.open(io.BytesIO(base64.b64decode(page["url"].partition(",")[2]))).size


@pytest.mark.parametrize("what", ["markdown", "doctags", "pages"])
def test_each_needs_the_key_and_is_not_in_the_schema(client, url, what):
    assert httpx.post(f"{url}/render/{what}", json={}).status_code == 401
    assert client.post(f"/render/{what}", json={}).status_code == 400
    assert f"/render/{what}" not in client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<b onclick=x>a</b>", "&lt;b onclick=x&gt;a&lt;/b&gt;"),
        ("![<i>](https://example.com/a.png)", "[Picture: &lt;i&gt;]"),
        *(
            (f"[a]({to})", f"[a]({to})")
            for to in ("javascript:x", "data:image/png;base64,AA", "/health", "//example.com")
        ),
        (
            "[a](https://example.com)",
            '<a href="https://example.com" target="_blank" rel="noopener noreferrer">a</a>',
        ),
        ("a\nb", "a<br>\nb"),
    ],
)
def test_markdown_gives_only_safe_html(text, html):
    assert to_html(text) == f"<p>{html}</p>\n"


def test_formatting_stops_when_its_client_has_left_or_its_time_is_up():
    token = is_cancelled.set(mock.Mock(side_effect=[False, False, True]))
    with pytest.raises(RequestError, match="cancelled"):
        to_html("*a* " * 10)
    is_cancelled.reset(token)
    with mock.patch.object(markdown, "_MAX_SECONDS", -1), pytest.raises(RequestError, match="took more than"):
        to_html("a")


@pytest.mark.parametrize(
    ("what", "body", "complaint"),
    [
        ("markdown", {"text": "a" * (2**18 + 1)}, "text"),
        (
            "markdown",
            {"text": "|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200 + "\nMore."},
            "too much markup",
        ),
        (
            "markdown",
            {"text": f"[a]: https://example.com/{'a' * 9000}\n\n" + "[a] " * 200},
            "too much markup",
        ),
        ("doctags", {"text": "<otsl>" + "<ecel>" * 200 + "<nl><ecel>" * 200}, "than fit on a page"),
        ("doctags", {"text": "<text>" * 9000}, "than fit on a page"),
        ("pages", {"file_data": data_url(text_pdf("a")), "pages": [1] * 9}, "pages"),
        ("pages", {"file_data": "report.pdf"}, "file_data"),
        ("pages", {"file_data": data_url(b"II*\0" + bytes(99))}, "PDF"),
    ],
    ids=["long", "cells", "links", "otsl", "tags", "many pages", "a path", "no PDF"],
)
def test_work_is_bounded(client, what, body, complaint):
    assert complaint in refusal(client.post(f"/render/{what}", json=body))["message"]


def test_pages_are_drawn_whole_or_small_and_one_that_fails_spoils_no_other(client):
    body = {"file_data": data_url(text_pdf("One", "Two")), "pages": [3, 2]}
    reply = client.post("/render/pages", json=body).json()
    missing, whole = reply["pages"]
    assert (reply["count"], size_of(whole), whole["text"]) == (2, (500, 200), "Two")
    assert "page 3" in missing["error"]
    assert size_of(client.post("/render/pages", json=body | {"thumbnails": True}).json()["pages"][1]) == (
        320,
        128,
    )


def test_a_document_model_is_named_and_without_docling_core_the_route_says_what_to_install(
    tiny_docling, monkeypatch
):
    monkeypatch.setitem(sys.modules, "foveal.parsers.docling", None)
    with served(tiny_docling) as server:
        assert server.get("/v1/models/tiny").json()["document_prompt"] == "Convert this page to docling."
        assert (
            "foveal[documents]"
            in refusal(server.post("/render/doctags", json={"text": "<text>a"}), 501)["message"]
        )
        assert server.post("/render/doctags", json={"text": "Yes."}).json()["markdown"] == "Yes."
