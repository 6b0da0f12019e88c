"""Asking, stopping, trying again, and how answers are shown."""

import re
import urllib.request

import httpx
import pytest

from tests.media.documents import text_pdf
from tests.page.browser import (
    CHAT,
    ENDLESS,
    KEY,
    PHONE,
    alter_requests,
    answer_with,
    ask,
    button,
    chunk,
    clipboard,
    expect,
    file,
    hold,
    pdf,
    picture,
    reply_with,
    submit,
    texts_in,
    write,
)
from tests.support.media_fixtures import card, card_clip, image_bytes
from tests.support.server import wait_until

MARKUP = '<img src="x" onerror="alert(1)"><script>alert(2)</script> &amp; <b>bold</b>'
MARKDOWN = """# Fruit

| Name | Count |
|---|--:|
| **Pear** | 12 |

1. [Safe](https://example.com/)
2. ![Remote](https://example.com/a.png)"""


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
    plain = re.match(r"[^\n*_`#[\]|<>~\\&]+", so_far)[0]  # what follows a sign may be formatted later
    assert text.text_content().startswith(plain)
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
    expect(button(page, "Undo")).to_be_hidden()


def test_a_new_conversation_can_be_undone(page):
    ask(page, "Old", picture())
    for _ in range(2):
        button(page, "New conversation").click()
    expect(page.locator(".turn")).to_have_count(0)
    button(page, "Undo").click()
    expect(page.locator("figure .name")).to_have_text(["card.png"])
    body = ask(page, "More")
    assert texts_in(body) == ["Old", "More"]
    assert body["messages"][0]["content"][0]["type"] == "image_url"


def test_on_a_phone_long_numbers_and_markers_are_shown_whole(page):
    page.set_viewport_size(PHONE)
    answer_with(page, "1284500.\n\n1. a\n5. b\n999. c\n1284500. d\n\nSo $x^2$")
    ask(page, "How many?")
    expect(page.locator(".text > p").first).to_have_text("1284500.")
    expect(page.locator(".text msup")).to_be_visible()
    # Each marker, and the room between the text's edge and the item's first letter.
    markers = page.locator(".text li").evaluate_all("""items => items.map(item => {
      const [range, marker] = [new Range(), getComputedStyle(item, "::before")];
      range.selectNodeContents(item);
      const room = range.getClientRects()[0].left - item.closest(".text").getBoundingClientRect().left;
      return [marker.content, room > parseFloat(marker.width) - 1];
    })""")
    assert markers == [[f'"{number}."', True] for number in (1, 5, 999, 1284500)]


def test_markdown_is_formatted_and_copied_as_it_was_written(page):
    answer_with(page, MARKDOWN)
    ask(page, "List them.")
    expect(page.get_by_role("heading", name="Fruit")).to_be_visible()
    expect(page.get_by_role("cell")).to_have_text(["Pear", "12"])
    expect(page.get_by_role("cell", name="12")).to_have_css("text-align", "right")
    expect(page.locator(".text ol > li")).to_have_text(["Safe", "[Picture: Remote]"])

    expect(button(page, "Copy")).to_be_visible()
    page.get_by_role("link", name="Safe").press("Tab")
    page.keyboard.press("Enter")
    expect(button(page, "Copied")).to_be_focused()
    assert clipboard(page) == MARKDOWN


def test_an_answer_that_the_server_cannot_format_stays_plain_and_copies_without_tls(page):
    page.route("**/render/markdown", lambda route: route.abort())
    answer_with(page, "- **a**\n- b")
    ask(page, "List them.")
    page.evaluate("Object.defineProperty(navigator, 'clipboard', { configurable: true })")
    button(page, "Copy").click()
    assert page.locator(".text").inner_text() == "- **a**\n- b"
    page.evaluate("delete navigator.clipboard")
    assert clipboard(page) == "- **a**\n- b"


@pytest.mark.slow
def test_a_stream_is_formatted_as_it_grows_with_one_request_at_a_time(page):
    held = hold(page, "**/render/markdown")
    alter_requests(page, **ENDLESS, bad_words=["<think>"], structured_outputs={"regex": r"(- a\n){9000}"})
    with page.expect_request("**/render/markdown"):
        submit(page, "Go on.")
    expect(page.locator(".text.plain")).to_contain_text("- a " * 5)
    (first,) = held
    page.route("**/render/markdown", lambda route: route.continue_())
    first.continue_()
    expect(page.locator(".text li").nth(8)).to_have_text("a")
    expect(button(page, "Stop")).to_be_visible()


def test_reasoning_is_folded_and_sent_back(page, url):
    def ids(text):
        body = {"prompt": text, "add_special_tokens": False}
        return httpx.post(f"{url}/tokenize", json=body, headers={"Authorization": f"Bearer {KEY}"}).json()[
            "tokens"
        ]

    # Each token is the likeliest until it has been written once.
    script = [*ids("<think>"), *ids("7"), *ids("</think>"), *ids("8")]
    biases = {str(token): 100 - 20 * place for place, token in enumerate(script)}
    alter_requests(page, logit_bias=biases, repetition_penalty=10, max_tokens=len(script))
    ask(page, "Think.")
    expect(page.locator(".text")).to_have_text("8")
    expect(page.locator(".reasoning p")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning p")).to_have_text("7", use_inner_text=True)
    assert ask(page, "Why?")["messages"][1] == {"role": "assistant", "content": "8", "reasoning": "7"}


def test_a_wait_shows_the_time_gone_and_why_the_server_is_not_ready(page):
    held = hold(page)
    page.route("**/health", lambda route: route.fulfill(status=503, json={"error": {"message": "Loading."}}))
    submit(page, "What is it?", picture())
    waiting = page.locator(".answer .waiting")
    expect(waiting).to_have_text(re.compile(r"Looking… \d+ sThe server is not ready. Loading."))
    held[0].continue_(post_data=held[0].request.post_data_json | {"max_tokens": 1})
    expect(page.locator(".speed")).to_be_visible()
    expect(waiting).to_have_count(0)


def test_a_double_click_on_stop_sends_nothing_and_the_question_stays_apart_from_a_new_draft(page):
    held, message = hold(page), page.get_by_label("Message")
    submit(page, "First", picture())
    page.keyboard.type("Second")
    button(page, "Stop").dblclick(delay=50)
    expect(page.locator(".turn")).to_have_text(re.compile("card.png.*First.*Stopped."))
    button(page, "Edit").click()
    expect(page.get_by_role("alert")).to_contain_text("Send or clear the message")
    expect(message).to_have_value("Second")
    assert len(held) == 1

    alter_requests(page, max_tokens=1)
    warning = page.get_by_text("Later questions are sent without this message.").filter(visible=True)
    expect(warning).to_have_count(1)
    assert texts_in(ask(page, "Second")) == ["Second"]
    expect(page.locator(".turn").last.get_by_text("Sent without card.png.")).to_be_visible()
    expect(warning).to_have_count(1)
    button(page, "Edit").click()
    expect(message).to_have_value("First")
    expect(button(page, "Remove card.png")).to_be_visible()
    expect(page.locator(".question")).to_have_text(["YouSecond"])


@pytest.mark.slow
def test_a_question_that_escape_stopped_can_be_tried_again_later(page):
    hold(page)
    submit(page, "First")
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_have_text("Stopped.")
    alter_requests(page, max_tokens=1)
    ask(page, "Second")
    with page.expect_request(CHAT) as sent:
        button(page, "Retry").click()
    assert texts_in(sent.value.post_data_json) == ["Second", "First"]
    expect(page.locator(".question p")).to_have_text(["Second", "First"])


def test_leaving_warns_only_if_something_would_be_lost(page):
    def warns():
        dialogs = []
        page.on("dialog", note := lambda dialog: dialogs.append(dialog.type))
        page.reload()
        page.remove_listener("dialog", note)
        return dialogs == ["beforeunload"]

    page.get_by_label("Message").press_sequentially("A draft")
    assert warns()
    ask(page, "A question")
    assert warns()
    page.get_by_label("Message").click()
    assert not warns()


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
    assert body["media_io_kwargs"] == {"image": {"default_max_tokens": 4096}}
    expect(page.locator("figcaption")).to_contain_text("Whole image")
    expect(page.locator(".ending")).to_have_text("Cut off at the token limit.")


def test_markup_in_a_name_a_question_an_answer_or_an_error_stays_text(page):
    name = "<img src=x onerror=alert(3)>.png"
    answer_with(page, MARKUP)
    ask(page, MARKUP, file(name, image_bytes(card())))
    expect(button(page, "Copy")).to_be_visible()
    expect(page.locator(".question p, .text p")).to_have_text([MARKUP] * 2)
    expect(page.get_by_role("status")).to_have_text(MARKUP)
    ask(page, "And this?", file(name, b"not a picture"))
    expect(page.get_by_role("alert")).to_contain_text(name)
    expect(page.locator(".name")).to_have_text([name] * 3)
    expect(page.locator("body script, main img, .text p *")).to_have_count(0)


def test_on_a_phone_nothing_scrolls_sideways_and_every_control_fits_a_finger(page):
    page.set_viewport_size(PHONE)
    word = "w" * 120
    reply = f"{word}\n\n|{word}|\n|-|\n\n```\n{word}\n```"
    answer_with(page, reply)
    wide, tall = file(f"{word}.png", image_bytes(card(900, 30))), file("tall.png", image_bytes(card(30, 900)))
    ask(page, word, wide, tall, file(f"{word}.mp4", card_clip(60), "video/mp4"))
    expect(button(page, "Copy")).to_be_visible()
    reply_with(page, {**chunk(""), "choices": [{"delta": {"reasoning": word}}]})
    ask(page, "Think.")
    page.get_by_text("Reasoning").last.click()
    expect(button(page, "Retry")).to_be_visible()
    write(page, word, file(f"{word}.txt", b"", "text/plain"), pdf(text_pdf(*"abcde"), f"{word}.pdf"))
    expect(page.get_by_role("alert")).to_contain_text(word)
    button(page, "Settings").click()

    areas = page.locator("html, #scroller, .sight, .drawing, #attachments, #error-text, #settings")
    overflowing = "nodes => nodes.filter(n => n.scrollWidth > n.clientWidth).map(n => n.id || n.className)"
    assert areas.evaluate_all(overflowing) == []
    # A page's checkbox is pressed anywhere on its sheet.
    controls = page.locator("button, summary, select, textarea, input:not(.sheet input), .sheet").filter(
        visible=True
    )
    sizes = controls.evaluate_all("nodes => nodes.map(n => [n.outerHTML, n.offsetWidth, n.offsetHeight])")
    assert len(sizes) > 15
    assert [control for control, width, height in sizes if min(width, height) < 44] == []
