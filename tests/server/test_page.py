"""The page, in headless Chromium, against a server process."""

import io
import json
import re
import shutil
import urllib.request

import numpy as np
import PIL.Image
import pillow_heif
import pytest

from tests.support.media_fixtures import (
    UPRIGHT_CORNERS,
    card,
    card_clip,
    corners,
    counter_clip,
    image_bytes,
    noise,
    read_counter,
)
from tests.support.server import serving, wait_until

sync_api = pytest.importorskip("playwright.sync_api", reason="the page's tests need: pip install playwright")
expect = sync_api.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(
    not CHROMIUM,
    reason="the page's tests need `chromium` on PATH: on Debian, run `apt-get install chromium`; "
    "elsewhere, run `playwright install chromium` and link its executable under that name",
)

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
PATIENCE_MS = 60_000  # only ends a test that would otherwise hang
CONTEXT = 32_768
ENDLESS = {"ignore_eos": True, "max_tokens": CONTEXT - 1000}
MARKUP = '<img src="x" onerror="alert(1)"><script>alert(2)</script> &amp; <b>bold</b>'

HAND_OVER = """([type, name, mimeType, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: mimeType }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  return document.body.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


@pytest.fixture(scope="module")
def url(tiny_smolvlm):
    longer = json.dumps({"text_config": {"max_position_embeddings": CONTEXT}})
    flags = ["--api-key", KEY, "--served-model-name", "tiny", "--max-body-bytes", 10**6]
    with serving(tiny_smolvlm, *flags, "--hf-overrides", longer) as base:
        yield base


@pytest.fixture(scope="module")
def context():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        yield chromium.new_context()  # shared, since each is slow to start; the page stores nothing
        chromium.close()


@pytest.fixture
def blank_page(context, url):
    """Fails its test on a script or CSP error, a dialog, or a request to another origin."""
    page, faults, addresses = context.new_page(), [], []
    page.set_default_timeout(PATIENCE_MS)
    page.on("console", lambda line: faults.append(line.text) if is_fault(line) else None)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: addresses.append(request.url.removeprefix("blob:")))
    yield page
    page.close()
    assert faults == []
    assert [address for address in addresses if not address.startswith(f"{url}/")] == []


@pytest.fixture
def page(blank_page, url):
    """The browser adds the key itself, so to the page this is a server that needs none."""
    blank_page.set_extra_http_headers({"Authorization": f"Bearer {KEY}"})
    blank_page.goto(url)
    expect(blank_page.locator("#model")).to_have_text("tiny")
    alter_requests(blank_page, max_tokens=4, ignore_eos=True)
    return blank_page


def is_fault(line):
    """Chromium itself logs each API call that fails."""
    is_refusal = line.text.startswith("Failed to load resource") and "/v1/" in line.location["url"]
    return line.type in ("error", "warning") and not is_refusal


def alter_requests(page, **fields):
    """Steers the random weights, through fields that the page does not offer."""
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def reply_with(page, *payloads):
    """For streams that this model never sends."""
    body = "".join(f"data: {data if data == '[DONE]' else json.dumps(data)}\n\n" for data in payloads)
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def chunk(text, **fields):
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}
    return {"choices": [{"delta": {"content": text}, "finish_reason": None}], "usage": usage, **fields}


def file(name, data, mime_type="image/png"):
    return {"name": name, "mimeType": mime_type, "buffer": data}


def submit(page, text, *files):
    """Returns the body that the page sent."""
    if files:
        page.locator("#picker").set_input_files(files)
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def ask(page, text, *files):
    body = submit(page, text, *files)
    expect(button(page, "Send")).to_be_visible()
    return body


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def labels(pictures):
    return pictures.evaluate_all("nodes => nodes.map(node => node.ariaLabel)")


def pixels(picture):
    picture.scroll_into_view_if_needed()
    data_url = picture.locator("canvas").evaluate("canvas => canvas.toDataURL()")
    with urllib.request.urlopen(data_url) as png:
        return np.asarray(PIL.Image.open(png).convert("RGB"))


def aborted_requests(url):
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        return float(re.search(r'_total\{finished_reason="abort".*\} (\S+)', reply.read().decode())[1])


def test_an_answer_streams_until_stop_cancels_it_on_the_server(page, url):
    aborted = aborted_requests(url)
    alter_requests(page, **ENDLESS)
    submit(page, "Go on.")
    text = page.locator(".text")
    expect(text).not_to_be_empty()
    so_far = text.text_content()
    expect(text).not_to_have_text(so_far)
    expect(page.locator(".speed")).to_contain_text(re.compile(r"\d m?s to first token[\d.,]+ tokens/s"))

    button(page, "Stop").click()
    expect(page.locator(".ending")).to_have_text("Stopped.")
    assert text.text_content().startswith(so_far)
    wait_until(lambda: aborted_requests(url) == aborted + 1)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_new_conversation_cancels_the_answer_and_forgets_the_old_one(page, url):
    aborted = aborted_requests(url)
    alter_requests(page, **ENDLESS)
    submit(page, "Old", file("card.png", image_bytes(card())))
    expect(page.locator(".text")).not_to_be_empty()
    button(page, "New conversation").click()
    expect(button(page, "Choose a file")).to_be_visible()
    wait_until(lambda: aborted_requests(url) == aborted + 1)

    alter_requests(page, max_tokens=1)
    assert ask(page, "New")["messages"] == [{"role": "user", "content": [{"type": "text", "text": "New"}]}]


def test_escape_before_the_first_token_gives_the_message_back(page):
    held = []
    page.route(CHAT, lambda route: held.append(route))
    submit(page, "First", file("card.png", image_bytes(card())))
    page.keyboard.type("Second")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message")).to_have_value("First\nSecond")
    expect(button(page, "Remove card.png")).to_be_visible()
    expect(page.locator(".turn")).to_have_count(0)


def test_tiles_are_drawn_in_place_and_marked_once_cached(page):
    picture = np.asarray(card()) // 8 * 8 + noise(96, 64) // 32  # so that no two tiles are alike
    ask(page, "What is it?", file("card.png", image_bytes(picture)))
    first = page.locator(".answer").first
    assert labels(first.get_by_role("img")) == ["Tiles: 0 of 6 cached", "Overview: encoded"]
    expect(first).to_contain_text("6 tiles and an overview")
    expect(first.locator(".cached")).to_have_count(0)
    tiles = first.get_by_role("img", name="Tiles")
    assert corners(pixels(tiles)) == UPRIGHT_CORNERS
    whole, boxes = tiles.bounding_box(), [unit.bounding_box() for unit in tiles.locator(".unit").all()]
    cells = [((b["x"] - whole["x"]) / b["width"], (b["y"] - whole["y"]) / b["height"]) for b in boxes]
    np.testing.assert_allclose(cells, [(x, y) for y in range(2) for x in range(3)], atol=0.02)

    body = ask(page, "And this?", file("other.png", image_bytes(noise(96, 32, seed=1))))
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "user"]
    second = page.locator(".answer").last
    old, new = second.locator("figure").all()
    assert labels(old.get_by_role("img")) == ["Tiles: 6 of 6 cached", "Overview: cached"]
    assert labels(new.get_by_role("img")) == ["Tiles: 0 of 3 cached", "Overview: encoded"]
    expect(old).to_contain_text(re.compile("card.png.*7 from the cache"))
    expect(new).to_contain_text(re.compile("other.png.*4 encoded"))
    marks = old.locator(".unit").evaluate_all(
        "units => units.map(u => getComputedStyle(u, '::after').content)"
    )
    assert marks == ['"✓"'] * 7
    expect(second.locator(".speed")).to_contain_text(re.compile(r"generated[1-9]\d* of \d+ prompt tokens"))


def test_a_clip_shows_the_very_frames_that_were_chosen(page):
    clip = counter_clip(40, fps=10, container="webm", codec="libvpx-vp9")
    ask(page, "What happens?", file("count.webm", clip, "video/webm"))
    frames = page.get_by_role("img", name="Frame at")
    assert labels(frames) == [f"Frame at 0:0{time}: encoded" for time in ("0.0", "1.3", "2.6", "3.9")]
    assert [read_counter(pixels(frame)) for frame in frames.all()] == [0, 13, 26, 39]


WHOLE, LEFT, RIGHT = [0, 0, 1, 1], [0, 0, 0.5, 1], [0.5, 0, 1, 1]


@pytest.mark.parametrize(
    ("boxes", "cached", "contents", "states"),
    [
        ([WHOLE] * 2, [True, False], "3 frames in 2 pairs", ["cached", "cached", "encoded"]),
        (
            [WHOLE, LEFT, RIGHT] * 2,
            [True] * 4 + [False] * 2,
            "2 frames and 4 tiles",
            ["3 of 3 cached", "1 of 3 cached"],
        ),
    ],
    ids=["pairs", "tiled frames"],
)
def test_units_that_are_not_single_frames(page, boxes, cached, contents, states):
    report = {
        "modality": "video",
        "source_size": [96, 64],
        "size": [96, 64],
        "spans": [[0, 4]] * len(boxes),
        "boxes": boxes,
        "cached": cached,
        "frame_times": [index / 10 for index in range(len(states))],
        "notes": ["A note."],
        "num_encoded_units": cached.count(False),
        "num_cached_units": cached.count(True),
    }
    reply_with(page, chunk("A card.", media=[report]), "[DONE]")
    ask(page, "What happens?", file("card.mp4", card_clip(), "video/mp4"))
    assert [label.split(": ")[1] for label in labels(page.get_by_role("img", name="Frame at"))] == states
    expect(page.locator("figcaption")).to_contain_text(re.compile(f"{contents}.*A note."))


def test_files_without_a_preview_or_a_type_are_still_answered(page):
    heic = io.BytesIO()
    pillow_heif.from_pillow(card()).save(heic)
    files = {
        "a.HEIC": heic.getvalue(),
        "b.tif": image_bytes(card(), "TIFF"),
        "c.mov": card_clip(codec="libx265"),
    }
    ask(page, "Compare.", *(file(name, data, "application/octet-stream") for name, data in files.items()))
    expect(page.locator("figure .name")).to_have_text(list(files))
    expect(page.locator("figure.image")).to_contain_text(["this browser has no preview"] * 2)
    clip = page.locator("figure.video")  # with the right hardware, Chromium decodes HEVC
    expect(clip.get_by_text("this browser has no preview").or_(clip.locator("canvas")).first).to_be_visible()
    expect(page.locator("figure").first.locator(".unit")).to_have_count(7)


def test_pasted_dropped_and_picked_files_are_sent_unless_removed(page):
    def hand_over(event, name, data, mime_type="image/png"):
        browser_acts_too = page.evaluate(HAND_OVER, [event, name, mime_type, list(data)])
        assert not browser_acts_too

    png = image_bytes(card())
    hand_over("paste", "pasted.png", png)
    hand_over("dragenter", "dropped.mp4", b"")
    expect(page.get_by_text("Drop to attach")).to_be_visible()
    hand_over("drop", "dropped.mp4", card_clip(), "video/mp4")
    expect(page.get_by_text("Drop to attach")).to_be_hidden()
    hand_over("drop", "notes.txt", b"words", "text/plain")
    expect(page.get_by_role("alert")).to_have_text("notes.txt is neither an image nor a clip.")
    with page.expect_file_chooser() as chooser:
        button(page, "Attach an image or a clip").press("Enter")
    chooser.value.set_files(file("picked.png", png))
    expect(page.locator("#attachments .name")).to_have_text(["pasted.png", "dropped.mp4", "picked.png"])

    button(page, "Remove picked.png").press("Enter")
    (message,) = ask(page, "")["messages"]
    assert [part["type"] for part in message["content"]] == ["image_url", "video_url"]
    expect(page.locator("figure .name")).to_have_text(["pasted.png", "dropped.mp4"])


def test_settings_are_checked_and_sent(page):
    button(page, "Settings").click()
    page.get_by_label("Detail").select_option("Low")
    page.get_by_label("Temperature").fill("0.5")
    page.get_by_label("Max tokens").fill("0")
    page.keyboard.press("Escape")
    page.get_by_label("Message").fill("Hello")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Max tokens")).to_be_focused()

    page.get_by_label("Max tokens").fill("4")
    body = ask(page, "Hello", file("card.png", image_bytes(card())))
    assert (body["max_tokens"], body["temperature"]) == (4, 0.5)
    expect(page.locator("figcaption")).to_contain_text("Whole image")
    expect(page.locator(".ending")).to_have_text("Cut off at the token limit.")


@pytest.mark.parametrize(
    ("size", "complaint"),
    [(100, "^broken.png: .*format"), (750_000, "exceeds the limit")],
    ids=["400", "413"],
)
def test_a_refusal_keeps_the_text_and_the_files(page, size, complaint):
    ask(page, "Compare.", file("good.png", image_bytes(card())), file("broken.png", b"?" * size))
    expect(page.get_by_role("alert")).to_have_text(re.compile(complaint))
    expect(page.get_by_label("Message")).to_have_value("Compare.")
    expect(page.locator("#attachments .name")).to_have_text(["good.png", "broken.png"])

    button(page, "Remove broken.png").click()
    button(page, "Send").click()
    expect(page.locator("figure .name")).to_have_text(["good.png"])
    expect(page.locator(".turn")).to_have_count(1)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_what_the_server_would_refuse_is_not_offered(page):
    picker = page.locator("#picker")
    picker.set_input_files([file("large.png", b"?" * 750_001)])
    expect(page.get_by_role("alert")).to_have_text("large.png is too large to send (751 kB; at most 750 kB).")
    assert {".mp4", ".avi", "video/*"} & set(picker.get_attribute("accept").split(",")) == {".mp4"}


def test_a_server_that_is_gone_or_breaks_off_is_reported(page):
    page.route(CHAT, lambda route: route.abort())
    ask(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("The server did not answer.")
    expect(page.get_by_label("Message")).to_have_value("Hello")

    reply_with(page, chunk("Half"))
    ask(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("The connection was lost")

    reply_with(page, chunk("Some"), {"error": {"message": "The engine failed.", "code": 500}})
    ask(page, "Again")
    expect(page.get_by_role("alert")).to_have_text("The engine failed.")
    expect(page.locator(".text")).to_have_text(["Half", "Some"])
    expect(page.locator(".ending")).to_have_text(["Interrupted by an error."] * 2)


def test_the_key_is_asked_for_until_it_is_right(blank_page, url):
    page = blank_page
    page.goto(url)
    alter_requests(page, max_tokens=4, ignore_eos=True)
    key = page.get_by_label("API key")
    expect(key).to_be_focused()
    ask(page, "Hello")
    expect(key).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The server did not accept that key.")
    page.keyboard.type(f"{KEY}\n")
    expect(key).to_be_hidden()
    expect(page.get_by_label("Message")).to_have_value("Hello")
    page.keyboard.press("Enter")
    expect(page.locator(".speed")).to_contain_text("4 generated")


def test_markup_in_a_name_a_question_an_answer_or_an_error_stays_text(page):
    name = "<img src=x onerror=alert(3)>.png"
    alter_requests(page, structured_outputs={"choice": [MARKUP]})
    ask(page, MARKUP, file(name, image_bytes(card())))
    expect(page.locator(".question p, .text")).to_have_text([MARKUP] * 2)
    expect(page.get_by_role("status")).to_have_text(MARKUP)
    ask(page, "And this?", file(name, b"not a picture"))
    expect(page.get_by_role("alert")).to_contain_text(name)
    expect(page.locator(".name")).to_have_text([name] * 3)
    expect(page.locator("body script, main img, .text *")).to_have_count(0)


def test_nothing_scrolls_sideways_on_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    word = "w" * 120
    alter_requests(page, structured_outputs={"choice": [word]})
    wide, tall = file(f"{word}.png", image_bytes(card(900, 30))), file("tall.png", image_bytes(card(30, 900)))
    ask(page, word, wide, tall, file(f"{word}.mp4", card_clip(60), "video/mp4"))
    expect(page.locator(".text")).to_have_text(word)
    ask(page, word, file(f"{word}.png", b"not a picture"))
    expect(page.get_by_role("alert")).to_contain_text(word)
    button(page, "Settings").click()
    areas = page.locator("html, #scroller, .sight, .drawing, #attachments, #error-text, #settings")
    overflowing = "nodes => nodes.filter(n => n.scrollWidth > n.clientWidth).map(n => n.id || n.className)"
    assert areas.evaluate_all(overflowing) == []
