"""Drives the page."""

import json
import re
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import numpy as np
import PIL.Image

from tests.support.media_fixtures import card, counter_frame, image_bytes

try:
    from playwright import sync_api
    from playwright.sync_api import expect
except ImportError:  # the fixture that starts the browser then skips
    sync_api = expect = None

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
PATIENCE_MS = 60_000  # only ends a test that would otherwise hang
CONTEXT = 32_768
LONGER = json.dumps({"text_config": {"max_position_embeddings": CONTEXT}})
MAX_BODY_BYTES = 10**6
ENDLESS = {"ignore_eos": True, "max_tokens": CONTEXT - 1000}
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 320, "height": 640}


@contextmanager
def watched(page):
    """Fails on a script or CSP error, a dialog, or a request to another origin. It leaves the tab as new."""
    faults, hosts = [], set()

    def answer(dialog):
        if dialog.type != "beforeunload":
            faults.append(dialog.message)
        dialog.accept()

    listeners = {
        "console": lambda line: faults.append(line.text) if _is_fault(line) else None,
        "pageerror": lambda error: faults.append(str(error)),
        "dialog": answer,
        "request": lambda request: hosts.add(urlsplit(request.url.removeprefix("blob:")).netloc),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield
    own_host = urlsplit(page.url).netloc
    page.goto("about:blank")
    page.unroute_all(behavior="ignoreErrors")
    page.set_extra_http_headers({})
    page.set_viewport_size(DESKTOP)
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []
    assert hosts == {own_host}


def _is_fault(line):
    """Chromium itself logs each API call that fails."""
    is_call = re.search("/(v1/|render/|health)", line.location["url"])
    return line.type in ("error", "warning") and not (
        is_call and line.text.startswith("Failed to load resource")
    )


def visit(page, url):
    page.goto(url)
    expect(page.locator("#model")).to_have_text("tiny")
    alter_requests(page, max_tokens=4, ignore_eos=True)


def alter_requests(page, **fields):
    """Steers the random weights, through fields that the page does not offer."""
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def answer_with(page, text):
    """Has the model write this. The ban keeps it from thinking first."""
    alter_requests(page, structured_outputs={"choice": [text]}, bad_words=["<think>"])


def describe_model(page, url, **fields):
    """Changes what the server says of its model."""
    (own,) = httpx.get(f"{url}/v1/models", headers={"Authorization": f"Bearer {KEY}"}).json()["data"]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [own | fields]}))


def hold(page, pattern=CHAT):
    """Returns the list of requests that wait, until a test lets them go on."""
    held = []
    page.route(pattern, lambda route: held.append(route))
    return held


def reply_with(page, *payloads):
    """For streams that this model never sends."""
    body = "".join(f"data: {data if data == '[DONE]' else json.dumps(data)}\n\n" for data in payloads)
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def chunk(text, **fields):
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}
    return {"choices": [{"delta": {"content": text}, "finish_reason": None}], "usage": usage, **fields}


def file(name, data, mime_type="image/png"):
    return {"name": name, "mimeType": mime_type, "buffer": data}


def picture(name="card.png"):
    return file(name, image_bytes(card()))


def pdf(data, name="report.pdf"):
    return file(name, data, "application/pdf")


def tiff(count, name="scan.tiff"):
    """Its pages are counter frames from 1."""
    first, *others = (PIL.Image.fromarray(counter_frame(number + 1)) for number in range(count))
    return file(name, image_bytes(first, "TIFF", save_all=True, append_images=others), "image/tiff")


def attach(page, *files):
    page.locator("#picker").set_input_files(files)


def write(page, text, *files):
    """Writes a message and presses Enter."""
    if files:
        attach(page, *files)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def submit(page, text, *files):
    """Returns the body that the page sent."""
    with page.expect_request(CHAT) as sent:
        write(page, text, *files)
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


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def texts_in(body):
    """Of the user's messages."""
    questions = [message["content"] for message in body["messages"] if message["role"] == "user"]
    return [part["text"] for content in questions for part in content if part["type"] == "text"]
