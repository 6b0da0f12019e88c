"""Keys, limits, proxies, and a server that goes away."""

import re

import pytest

from tests.media.documents import text_pdf
from tests.page.browser import (
    CHAT,
    CONTEXT,
    ENDLESS,
    KEY,
    LONGER,
    alter_requests,
    answer_with,
    ask,
    attach,
    button,
    chunk,
    describe_model,
    expect,
    file,
    pdf,
    picture,
    reply_with,
    submit,
    visit,
    write,
)
from tests.support.media_fixtures import image_bytes, noise
from tests.support.server import server_process, serving


def test_the_key_is_asked_for_until_it_is_right_and_send_uses_a_typed_one(blank_page, url):
    page = blank_page
    page.goto(url)
    alter_requests(page, max_tokens=4, ignore_eos=True)
    key = page.get_by_label("API key")
    expect(key).to_be_focused()
    write(page, "Hello", pdf(text_pdf("One")))
    expect(button(page, "Send")).to_be_visible()
    expect(key).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The server did not accept that key.")
    page.keyboard.type(KEY)
    button(page, "Send").click()
    expect(page.locator(".speed")).to_contain_text("4 generated")
    expect(page.locator(".question")).to_contain_text(re.compile("report.pdf.*1 page.*Hello"))
    expect(key).to_be_hidden()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_refusal_in_the_background_leaves_the_focus_where_the_user_types(page):
    page.route("**/render/*", lambda route: route.fulfill(status=401, json={"error": {"message": "No key."}}))
    attach(page, pdf(text_pdf("One")))
    expect(page.get_by_label("API key")).to_be_visible()
    page.keyboard.type("Hello")
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_a_server_that_is_gone_or_breaks_off_is_reported_and_can_be_tried_again(page):
    alert = page.get_by_role("alert")
    page.route(CHAT, lambda route: route.abort())
    ask(page, "Hello")
    expect(alert).to_contain_text("The server did not answer.")
    expect(page.locator("#model")).to_have_text("Not connected")

    reply_with(page, chunk("Half"))
    button(page, "Retry").click()
    expect(alert).to_contain_text("The connection was lost")

    page.route(CHAT, lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    button(page, "Retry").click()
    expect(alert).to_contain_text("The server did not answer.")
    expect(page.locator(".text")).to_have_text("Half")

    reply_with(page, chunk("Some"), {"error": {"message": "The engine failed.", "code": 500}})
    button(page, "Retry").click()
    expect(alert).to_have_text("The engine failed.")
    expect(page.locator(".ending")).to_have_text("Interrupted by an error.")

    answer_with(page, "All")
    button(page, "Retry").click()
    expect(page.locator(".text")).to_have_text("All")
    expect(page.locator(".ending, .actions button")).to_have_count(0)
    expect(page.locator("#model")).to_have_text("tiny")


@pytest.mark.slow
def test_a_server_that_is_killed_mid_answer_answers_a_retry_once_it_is_back(blank_page, tiny_smolvlm):
    page, flags = blank_page, ["--served-model-name", "tiny", "--hf-overrides", LONGER]
    with server_process(tiny_smolvlm, *flags) as (process, url):
        visit(page, url)
        alter_requests(page, **ENDLESS)
        submit(page, "Go on.", picture())
        expect(page.locator(".text")).not_to_be_empty()
        process.kill()
        expect(page.get_by_role("alert")).to_contain_text("The connection was lost")
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("The server did not answer.")
    with serving(tiny_smolvlm, *flags, "--port", url.rpartition(":")[2]):
        alter_requests(page, structured_outputs={"choice": ["Back"]})
        button(page, "Retry").click()
        expect(page.locator(".text")).to_have_text("Back")
        expect(page.locator("figure .name")).to_have_text(["card.png"])


def test_a_server_that_has_come_back_with_another_model_is_shown_with_its_limits(page, url):
    attach(page, pdf(text_pdf("One", "Two")), file("a.mp4", b"?" * 100, "video/mp4"))
    expect(page.locator("#attachments")).to_contain_text("PDF · 2 pages")
    describe_model(page, url, id="other", max_pages=1, input_modalities=["text", "image"])
    write(page, "Compare.")
    expect(page.locator("#model")).to_have_text("other")
    expect(page.locator(".faulty")).to_contain_text(["Choose at most 1 page.", "takes no video input"])

    message, limit = page.get_by_label("Message"), page.get_by_label("Max tokens")
    reads, chats = ("Prompt (optional)", ""), ("Ask a question", "512")
    for prompt, (placeholder, tokens) in (("Read.", reads), (None, chats), ("", reads), (None, chats)):
        describe_model(page, url, document_prompt=prompt)
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(message).to_have_attribute("placeholder", placeholder)
        expect(limit).to_have_value(tokens)
    expect(page.locator(".faulty")).to_have_count(0)


def test_a_conversation_that_outgrows_the_context_offers_a_new_one(page):
    ask(page, "Hello")
    ask(page, "7" * CONTEXT)
    expect(page.get_by_role("alert")).to_have_text(
        "This conversation is too long for the model. You can start a new conversation."
    )
    button(page, "Start a new conversation").click()
    expect(page.locator(".turn")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("7" * CONTEXT)
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_have_text(
        "This message is too long for the model. You can shorten it."
    )
    expect(page.locator("#remedies button")).to_have_count(0)


def test_a_conversation_that_outgrows_the_body_limit_goes_on_at_low_detail(page):
    first, second = (file(f"{seed}.png", image_bytes(noise(400, 400, seed))) for seed in range(2))
    ask(page, "What is it?", first)
    write(page, "And this?", second)
    expect(page.get_by_role("alert")).to_have_text(
        "This conversation is larger than the server accepts. "
        "You can start a new conversation or send it at low detail."
    )
    button(page, "Send at low detail").click()
    expect(page.locator(".answer").nth(1).locator("figcaption")).to_contain_text(["Whole image"] * 2)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_it_works_under_a_path_prefix(page, url):
    strays = []

    def proxy(route):
        address = route.request.url
        if address.startswith(f"{url}/foveal/"):
            altered = {"max_tokens": 4, "ignore_eos": True} if address.endswith("/completions") else None
            body = route.request.post_data_json | altered if altered else None
            route.continue_(url=address.replace("/foveal/", "/", 1), post_data=body)
        else:
            strays.append(address)
            route.abort()

    page.route(f"{url}/**", proxy)
    page.goto(f"{url}/foveal/")
    ask(page, "Read it.", pdf(text_pdf("One")))
    expect(page.locator(".text:not(.plain)")).to_be_attached()
    assert strays == []
