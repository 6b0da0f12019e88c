"""The routes that the page uses to show Markdown and a file's pages."""

import base64
import io

import httpx
import PIL.Image
import pytest

from tests.media.documents import text_pdf
from tests.page.browser import KEY
from tests.server.client import refusal
from tests.support.media_fixtures import card, image_bytes


@pytest.fixture(scope="module")
def client(url):
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as client:
        yield client


def data_url(data):
    return f"data:application/pdf;base64,{base64.b64encode(data).decode()}"


def size_of(page):
    return PIL.Image.open(io.BytesIO(base64.b64decode(page["url"].partition(",")[2]))).size


@pytest.mark.parametrize("what", ["markdown", "pages"])
def test_each_needs_the_key_and_is_not_in_the_schema(client, url, what):
    assert httpx.post(f"{url}/render/{what}", json={}).status_code == 401
    assert client.post(f"/render/{what}", json={}).status_code == 400
    assert f"/render/{what}" not in client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("what", "body", "complaint"),
    [
        ("markdown", {"text": "a" * (2**18 + 1)}, "text"),
        (
            "markdown",
            {"text": "|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200 + "\nMore."},
            "too much markup",
        ),
        ("pages", {"file_data": data_url(text_pdf("a")), "pages": [1] * 9}, "pages"),
        ("pages", {"file_data": "report.pdf"}, "file_data"),
        ("pages", {"file_data": data_url(b"Words")}, "PDF"),
    ],
    ids=["long", "cells", "many pages", "a path", "no document"],
)
def test_work_is_bounded(client, what, body, complaint):
    assert complaint in refusal(client.post(f"/render/{what}", json=body))["message"]


def test_pages_are_drawn_whole_or_small_and_one_that_fails_spoils_no_other(client):
    body = {"file_data": data_url(text_pdf("One", "Two")), "pages": [3, 2]}
    reply = client.post("/render/pages", json=body).json()
    missing, whole = reply["pages"]
    assert (reply["count"], size_of(whole)) == (2, (500, 200))
    assert "page 3" in missing["error"]
    assert size_of(client.post("/render/pages", json=body | {"edge": 320}).json()["pages"][1]) == (320, 128)


@pytest.mark.parametrize(
    ("data", "count", "size"),
    [
        (image_bytes(card(), "TIFF", save_all=True, append_images=[card(40, 20)]), 2, (40, 20)),
        (image_bytes(card()), 1, (96, 64)),
    ],
    ids=["TIFF", "PNG"],
)
def test_any_image_has_pages(client, data, count, size):
    reply = client.post("/render/pages", json={"file_data": data_url(data), "pages": [count]}).json()
    assert (reply["count"], size_of(reply["pages"][0])) == (count, size)
