"""A document model shows each page beside its Markdown."""

import re
from pathlib import Path

import pytest

from foveal.documents.page import ReadPage
from foveal.errors import MediaError
from foveal.parsers.elements import Box, Element
from tests.media.documents import text_pdf
from tests.page.browser import (
    PHONE,
    attach,
    button,
    clipboard,
    describe_model,
    expect,
    file,
    pdf,
    picture,
    tiff,
    visit,
    write,
)
from tests.server.client import data_url, served
from tests.support.elements import element, table, text
from tests.support.reading import reading_as

REPORT = text_pdf("One", "Two", "Three")
FRUIT = [
    element("heading", "Fruit"),
    element("formula", r"\frac{a}{2}"),
    Element("picture", Box(0, 0, 1, 0.5)),
]
COUNTS = [table([["Name", "Count"], ["Pear", "<b>12"]])]


@pytest.fixture(scope="module")
def server(tiny_docling):
    with served(tiny_docling) as server:
        yield server


@pytest.fixture
def page(blank_page, server):
    visit(blank_page, str(server.base_url))
    yield blank_page
    server.wait_until_idle()


def downloaded(page):
    with page.expect_download() as download:
        button(page, "Download").click()
    return download.value.suggested_filename, Path(download.value.path()).read_text()


def test_each_page_is_beside_its_markdown_and_the_whole_is_the_servers(page, server):
    doubtful = ReadPage(3, "layer", 500, 200, elements=COUNTS, problems=["a table is unsure"])
    with reading_as({1: FRUIT, 3: doubtful}):
        attach(page, pdf(REPORT, "my report.pdf"))
        page.get_by_label("Page 2", exact=True).uncheck()
        write(page, "")
        expect(page.locator(".summary")).to_contain_text("Read 2 of 2 pages. 1 needs a look.")
        body = {"file_data": data_url(REPORT), "filename": "my report.pdf", "pages": "1,3", "stream": False}
        whole = server.ask(body, "/v1/convert")
    first, second = page.locator(".spread").all()
    expect(first.get_by_role("heading", name="Fruit")).to_be_visible()
    expect(first.locator("mfrac")).to_have_text("a2")
    expect(first.get_by_role("img", name="Picture")).to_be_visible()
    expect(first.locator(".verdict")).to_have_count(0)
    button(page, "my report.pdf, page 3").click()
    expect(second).to_be_focused()
    expect(second.locator(".verdict, .problems")).to_have_text(["Needs a look", "A table is unsure."])
    expect(second.get_by_role("cell")).to_have_text(["Pear", "<b>12"])

    small = second.locator(".original img").bounding_box()
    second.get_by_role("button", name="Enlarge").click()
    large, frame, words = (
        second.locator(each).bounding_box() for each in (".original img", ".original", ".text")
    )
    assert large["width"] > 1.5 * small["width"]
    assert frame["x"] + frame["width"] < words["x"]
    page.set_viewport_size(PHONE)
    assert page.locator("#scroller").evaluate("node => node.scrollWidth <= node.clientWidth")

    button(page, "Copy all pages").click()
    assert clipboard(page) == whole["text"]
    (url,) = whole["pictures"].values()
    assert downloaded(page) == (
        "my report.md",
        whole["text"].replace("my%20report_pictures/page-1-1.png", url),
    )


def test_a_page_that_failed_or_was_not_reached_is_named_and_marked_until_a_retry_reads_it(page):
    pages = {1: [text("One")], 2: MediaError("it is torn"), 3: None}
    with reading_as(pages) as asked:
        write(page, "", tiff(3))
        expect(page.locator(".failed .problems")).to_have_text("It is torn.")
        button(page, "Stop").click()
        expect(page.locator(".summary p")).to_have_text("Read 1 of 3 pages. 1 failed.")
        expect(page.locator(".summary li")).to_have_text(
            ["scan.tiff, page 2It is torn.", "scan.tiff, page 3Not read."]
        )
        assert re.findall(r"One|Page \d is missing", downloaded(page)[1]) == [
            "One",
            "Page 2 is missing",
            "Page 3 is missing",
        ]
        pages |= {2: [text("Two")], 3: [text("Three")]}
        button(page, "Retry").click()
        expect(page.locator(".summary p")).to_have_text("Read 3 of 3 pages.")
    assert sorted(asked) == [1, 2, 2, 3, 3]
    expect(page.locator(".spread .text")).to_have_text(["One", "Two", "Three"])
    assert re.findall(r"^\w+$|missing", downloaded(page)[1], re.MULTILINE) == ["One", "Two", "Three"]


def test_a_file_with_more_pages_than_a_request_takes_is_read_whole(page, server):
    describe_model(page, str(server.base_url).rstrip("/"), max_pages=2)
    page.reload()
    expect(page.locator("#model")).to_have_text("tiny")
    sent = []
    page.route("**/v1/convert", lambda route: (sent.append(route.request.post_data_json), route.continue_()))
    with reading_as({1: [text("One")], 2: [text("Two")], 3: [text("Three")]}):
        write(page, "", tiff(3))
        assert re.findall(r"^\w+$", downloaded(page)[1], re.MULTILINE) == ["One", "Two", "Three"]
    assert [body["pages"] for body in sent] == ["1-2", "3"]


def test_a_file_that_is_refused_is_marked_and_does_not_stop_the_others(page):
    with reading_as({1: [text("Words")]}):
        write(page, "", file("broken.png", b"?"), picture())
        expect(page.locator(".summary li")).to_have_text(re.compile("^broken.png.*format"))
    expect(page.locator(".faulty")).to_contain_text("broken.png")
    expect(page.locator(".spread .text")).to_have_text("Words")
    assert re.search("broken.png.*is missing.*card.png.*Words", downloaded(page)[1], re.DOTALL)
