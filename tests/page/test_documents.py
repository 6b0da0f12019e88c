"""A document model shows each page beside its Markdown."""

import re

import httpx
import pytest

from tests.media.documents import text_pdf
from tests.page.browser import (
    CHAT,
    KEY,
    attach,
    button,
    clipboard,
    expect,
    file,
    pdf,
    picture,
    texts_in,
    visit,
    write,
)
from tests.support.server import serving

PROMPT = "Convert this page to docling."
BOX = "<loc_1><loc_1><loc_9><loc_9>"
PAGES = [
    f"<section_header_level_1>{BOX}Fruit</section_header_level_1>",
    f"<otsl>{BOX}<ched>Name<ched>Count<nl><fcel>Pear<fcel>12<nl></otsl>",
]


@pytest.fixture(params=["by its card", pytest.param("by its vocabulary", marks=pytest.mark.slow)])
def page(request, blank_page, url, tiny_docling):
    """The quick form spares a server, by adding to what the shared one says of its model."""
    if request.param == "by its vocabulary":
        with serving(tiny_docling, "--served-model-name", "tiny") as own_url:
            visit(blank_page, own_url)
            yield blank_page
        return
    headers = {"Authorization": f"Bearer {KEY}"}
    (card,) = httpx.get(f"{url}/v1/models", headers=headers).json()["data"]
    cards = {"data": [card | {"document_prompt": PROMPT}]}
    blank_page.route("**/v1/models", lambda route: route.fulfill(json=cards))
    blank_page.set_extra_http_headers(headers)
    visit(blank_page, url)
    yield blank_page


def reading(page, *texts):
    """The model writes one for each request, and None cuts the connection. Returns the bodies."""
    bodies, pending = [], list(texts)

    def steer(route):
        bodies.append(body := route.request.post_data_json)
        if text := pending.pop(0):
            route.continue_(
                post_data=body | {"structured_outputs": {"choice": [text]}, "bad_words": ["<think>"]}
            )
        else:
            route.abort()

    page.route(CHAT, steer)
    return bodies


def test_each_page_is_beside_its_markdown_and_a_retry_goes_on_where_it_failed(page):
    pytest.importorskip("docling_core")
    bodies = reading(page, PAGES[0], None, PAGES[1])
    attach(page, pdf(text_pdf("One", "Two", "Three")))
    page.get_by_label("Page 2", exact=True).uncheck()
    write(page, "")
    button(page, "Retry").click()
    expect(page.locator(".spread > h3 .name")).to_have_text(["report.pdf, page 1", "report.pdf, page 3"])
    first, second = page.locator(".spread").all()
    expect(first.get_by_role("heading", name="Fruit")).to_be_visible()
    expect(second.get_by_role("cell")).to_have_text(["Pear", "12"])
    assert [body["prediction"]["content"] for body in bodies] == ["One", "Three", "Three"]
    assert all(texts_in(body) == [PROMPT] and "max_tokens" not in body for body in bodies)
    original, text = (second.locator(part).bounding_box() for part in (".original canvas", ".text"))
    assert original["x"] + original["width"] < text["x"]
    assert text["y"] < original["y"] + original["height"]

    expect(button(page, "Copy")).to_have_count(2)
    button(page, "Copy all pages").click()
    assert re.fullmatch(r"## Fruit\n\n\| Name +\| +Count \|\n.*\n\| Pear +\| +12 \|", clipboard(page))


@pytest.mark.slow
def test_a_damaged_page_does_not_stop_the_others_and_tags_that_cannot_be_converted_are_shown(page):
    refusal = {"error": {"message": "The server needs docling-core."}}
    page.route("**/render/doctags", lambda route: route.fulfill(status=501, json=refusal))
    reading(page, PAGES[0], PAGES[0])
    write(page, "", file("broken.png", b"?"), picture())
    expect(page.locator(".spread .ending")).to_have_text(
        [re.compile("^broken.png: "), "The server needs docling-core."]
    )
    expect(page.locator(".text")).to_have_text(PAGES[0])
