"""`/v1/convert`"""

import base64
import io
import json
from unittest import mock

import numpy as np
import PIL.Image
import pytest

import foveal
from foveal.conversion.seal import sealed
from foveal.documents.page import ReadPage
from foveal.documents.page_reader import PageReader
from foveal.engine.engine import Engine
from foveal.errors import MediaError
from foveal.media.cancellation import check_cancelled
from foveal.parsers.elements import Box, Element
from tests.media.documents import PASSWORD, locked_pdf, text_pdf
from tests.server.client import data_url, events_of, picture, question, refusal, served
from tests.support.elements import element, text
from tests.support.media_fixtures import image_bytes, noise
from tests.support.reading import reading_as
from tests.support.server import media_host, wait_until

CONVERT = "/v1/convert"
THREE = {"file_data": data_url(text_pdf("One", "Two", "Three"))}
ENDING, BEGINNING = text("It goes on over the", 0.7), text("next page.", 0.2)


def scan(count):
    first, *others = (PIL.Image.fromarray(np.asarray(noise(96, 64, each))) for each in range(count))
    return {"file_data": data_url(image_bytes(first, "TIFF", save_all=True, append_images=others))}


def converted(server, body, **options):
    response = server.post(CONVERT, json=body, **options)
    events = events_of(response)
    assert response.text.endswith("data: [DONE]\n\n")
    return events


def test_each_page_has_an_event_and_the_document_joins_them(server):
    doubtful = ReadPage(2, "layer", 500, 200, elements=[BEGINNING], problems=["a table is unsure"])
    with reading_as({1: [ENDING], 2: doubtful, 3: MediaError("it is torn")}):
        *pages, whole = converted(server, THREE)
        assert server.ask(THREE | {"stream": False}, CONVERT) == whole | {"pictures": {}}
    assert [(each["object"], each["number"], each["source"], each["problems"]) for each in pages] == [
        ("page", 1, "model", []),
        ("page", 2, "layer", ["a table is unsure"]),
        ("page", 3, "failed", ["it is torn"]),
    ]
    assert pages[1]["text"] == "<!-- page 2 -->\n\nnext page.\n"
    assert "over the <!-- page 2 --> next page." in whole["text"]
    assert "Page 3 is missing" in whole["text"]
    assert [each["problems"] for each in whole["pages"]] == [each["problems"] for each in pages]


def test_the_options_choose_the_pages_the_headers_and_the_format(server):
    with reading_as({2: [element("page_header", "Draft", 0.01), text("Body", 0.5)]}) as asked:
        dropped = converted(server, THREE | {"pages": "2", "headers": "drop"})[-1]["text"]
        kept = converted(server, THREE | {"pages": "2", "to": "html", "filename": "a/<b>.pdf"})[-1]["text"]
    assert (asked, dropped) == ([2, 2], "<!-- page 2 -->\n\nBody\n")
    assert "Draft" in kept
    assert "<title>&lt;b&gt;</title>" in kept


@pytest.mark.parametrize("to", ["md", "html", "doctags", pytest.param("json", marks=pytest.mark.slow)])
def test_the_document_and_its_pictures_are_those_of_the_command(server, tiny_smolvlm, tmp_path, to):
    (source := tmp_path / "my report.v2.pdf").write_bytes(data := text_pdf("One", "Two", "Three"))
    pages = {
        1: [Element("picture", Box(0, 0, 0.5, 0.5)), ENDING],
        2: [BEGINNING],
        3: MediaError("it is torn"),
    }
    with reading_as(pages), mock.patch("foveal.conversion.seal.sealed", wraps=sealed) as sealing:
        (written,) = foveal.convert(source, out := tmp_path / "out", to=to, model=tiny_smolvlm)
        reply = server.ask(
            {"file_data": data_url(data), "filename": source.name, "to": to, "stream": False}, CONVERT
        )
    assert sealed(reply["text"], *sealing.call_args.args[1:]) == written.output.read_bytes()
    saved = {path.relative_to(out).as_posix(): data_url(path.read_bytes()) for path in out.rglob("*.png")}
    assert (reply["pictures"], len(saved)) == (saved, to != "doctags")


def test_a_picture_is_cut_from_the_upright_page_under_the_path_that_the_text_links_to(server):
    pixels = np.asarray(noise(96, 64))
    page = ReadPage(1, "model", 64, 96, 90, [Element("picture", Box(0, 0, 0.5, 0.25)), Element("picture")])
    with reading_as({1: page}):
        first, whole = converted(server, {"file_data": picture(), "filename": r"C:\in\my%20a b.png"})
    ((path, url),) = first["pictures"].items()
    assert path == "my%20a b_pictures/page-1-1.png"
    assert "(my%2520a%20b_pictures/page-1-1.png)\n\n<!-- picture -->" in whole["text"]
    cut = PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    np.testing.assert_array_equal(cut, np.rot90(pixels)[:24, :32])


@pytest.mark.parametrize(
    ("body", "param", "complaint"),
    [
        ({}, "file_data", "file_data or file_url"),
        ({"file_data": data_url(b"Words")}, "file_data", "format"),
        ({"file_data": data_url(locked_pdf())}, "file_data", "needs a password"),
        ({"file_data": picture()[:200]}, "file_data", "PNG"),
        ({"file_url": f"file://{__file__}"}, "file_url", "allowed"),
        (THREE | {"pages": "3-1"}, "pages", "rising"),
        (THREE | {"pages": "4"}, "pages", "ends at page 3"),
        (THREE | {"to": "pdf"}, "to", "md"),
        (THREE | {"prompt": " "}, "prompt", "prompt"),
        (THREE | {"temperature": 1}, "temperature", "greedily"),
        (scan(101), "file_data", '(max_pages); choose some with "pages": "1-100"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_can_give_no_page_is_refused(server, body, param, complaint):
    error = refusal(server.post(CONVERT, json=body))
    assert error["param"] == param
    assert complaint in error["message"]


def test_a_locked_file_is_fetched_and_opened(server):
    with media_host({"/a.pdf": locked_pdf()}) as host, reading_as({1: [text("Open")]}):
        assert "Open" in converted(server, {"file_url": f"{host.url}/a.pdf", "password": PASSWORD})[0]["text"]


def test_a_fault_of_the_readers_costs_one_page_and_is_not_shown(server):
    with reading_as({1: KeyError("a secret"), 2: [text("Two")], 3: []}):
        events = converted(server, THREE)
    assert [each["source"] for each in events[-1]["pages"]] == ["failed", "model", "model"]
    assert "secret" not in json.dumps(events)


def test_pages_are_paid_for_and_one_is_sent_before_the_rest_are_read(server):
    with (
        reading_as(dict.fromkeys(range(2, 13)) | {1: [text("First")]}) as asked,
        server.stream("POST", CONVERT, json=scan(12)) as response,
    ):
        lines = response.iter_lines()
        assert "First" in next(lines)
        wait_until(lambda: len(asked) == 9)
        assert server.service.llm.admission.budget.input_bytes > 8 * 12 * 96 * 64
        lines.close()
    server.wait_until_idle()
    assert len(asked) == 9


def test_a_file_that_is_slow_to_draw_holds_one_thread_until_its_client_leaves(server):
    drawing = []

    def draw_for_ever(*_):
        drawing.append(True)
        try:
            wait_until(check_cancelled)
        finally:
            drawing.pop()

    with mock.patch.object(PageReader, "_draw", draw_for_ever), server.connection(scan(8), CONVERT):
        wait_until(lambda: drawing)
        server.ask(question({"type": "file", "file": scan(1)}))
        assert len(drawing) == 1
    server.wait_until_idle()
    assert drawing == []


def test_a_full_budget_refuses_it_before_any_page_is_read(server):
    budget = server.service.llm.admission.budget
    with mock.patch.object(budget, "input_bytes", budget.input_capacity - 10**5), reading_as({}) as asked:
        refusal(server.post(CONVERT, json=THREE), 429)
    assert asked == []


def test_its_pages_are_one_request_to_the_queue_and_the_scheduler_and_end_with_it(
    tiny_smolvlm,
):
    added, add, step = [], Engine.add, Engine.step

    def noted_add(engine, request):
        add(engine, request)
        added.append(request)

    def step_for_chat(engine, **options):
        is_chat = any(each.job.priority == 0 and not each.finished for each in added)
        return step(engine, **options) if is_chat else []

    with (
        served(tiny_smolvlm, {"max_num_queued_reqs": 2}) as server,
        mock.patch.object(Engine, "add", noted_add),
        mock.patch.object(Engine, "step", step_for_chat),
    ):
        with server.connection(scan(4) | {"priority": 3}, CONVERT):
            wait_until(lambda: len(added) == 4)
            assert len({each.call for each in added}) == 1
            assert {each.job.priority for each in added} == {3}
            server.ask(question(max_tokens=1))
        server.wait_until_idle()


def test_each_key_and_each_salt_has_its_own_caches(tiny_smolvlm):
    def hits(key, **fields):
        before = server.metric("prefix_cache_hits_total")
        converted(server, scan(1) | {"max_tokens": 2, **fields}, headers={"X-Api-Key": key})
        return server.metric("prefix_cache_hits_total") - before

    with served(tiny_smolvlm, {"api_keys": ("one", "two")}) as server:
        refusal(server.post(CONVERT, json=scan(1)), 401)
        cold = hits("one")  # A page's own requests may share their beginning.
        assert hits("two") == hits("two", cache_salt="a") == cold < hits("one")
