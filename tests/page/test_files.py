"""Attaching files, and what the model saw of them."""

import io
import re

import numpy as np
import PIL.Image
import pillow_heif
import pytest

from tests.media.documents import PASSWORD, locked_pdf
from tests.page.browser import (
    alter_requests,
    ask,
    attach,
    button,
    chunk,
    expect,
    file,
    labels,
    pdf,
    picture,
    pixels,
    reply_with,
    tiff,
    write,
)
from tests.support.media_fixtures import (
    UPRIGHT_CORNERS,
    card,
    card_clip,
    corners,
    counter_clip,
    counter_frame,
    image_bytes,
    noise,
    pdf_bytes,
    read_counter,
)

HAND_OVER = """([type, name, mimeType, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: mimeType }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  return document.body.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


COPY_BOTH = """async ([text, bytes]) => navigator.clipboard.write([new ClipboardItem({
  "text/plain": new Blob([text], { type: "text/plain" }),
  "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }),
})])"""


def test_tiles_are_drawn_in_place_and_marked_once_cached(page):
    tinted = np.asarray(card()) // 8 * 8 + noise(96, 64) // 32  # so that no two tiles are alike
    ask(page, "What is it?", file("card.png", image_bytes(tinted)))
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


@pytest.mark.parametrize(
    ("container", "codec", "start"),
    [
        ("webm", "libvpx-vp9", 0),
        ("webm", "libvpx-vp9", 16.8),
        ("mp4", "libx264", 16.8),
        pytest.param("matroska", "libx264", 16.8, marks=pytest.mark.slow),
    ],
)
def test_a_clip_shows_the_very_frames_that_were_chosen(page, container, codec, start):
    times = [start + index / 10 for index in range(40)]
    clip = counter_clip(40, times=times, container=container, codec=codec)
    alter_requests(page, max_tokens=1, cache_salt=f"{container} {start}")
    ask(page, "What happens?", file(f"count.{container}", clip, f"video/{container}"))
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


def test_files_that_the_browser_cannot_show_or_name_are_still_answered(page):
    heic = io.BytesIO()
    pillow_heif.from_pillow(card()).save(heic)
    files = {
        "a.HEIC": heic.getvalue(),
        "b.tif": image_bytes(card(), "TIFF"),
        "c.mov": card_clip(codec="libx265"),
    }
    ask(page, "Compare.", *(file(name, data, "application/octet-stream") for name, data in files.items()))
    expect(page.locator("figure .name")).to_have_text(list(files))
    assert [corners(pixels(each)) for each in page.get_by_role("img", name="Tiles").all()] == [
        UPRIGHT_CORNERS
    ] * 2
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
    with page.expect_file_chooser() as chooser:
        button(page, "Attach a file").press("Enter")
    offered = set(chooser.value.element.get_attribute("accept").split(","))
    assert {".mp4", ".pdf", ".avi", "video/*"} & offered == {".mp4", ".pdf"}
    chooser.value.set_files(file("picked.png", png))
    expect(page.locator("#attachments .name")).to_have_text(["pasted.png", "dropped.mp4", "picked.png"])

    button(page, "Remove picked.png").press("Enter")
    (message,) = ask(page, "")["messages"]
    assert [part["type"] for part in message["content"]] == ["image_url", "video_url"]
    expect(page.locator("figure .name")).to_have_text(["pasted.png", "dropped.mp4"])


def test_text_and_a_picture_are_pasted_together(page):
    page.evaluate(COPY_BOTH, ["Words. ", list(image_bytes(card()))])
    page.get_by_label("Message").press("ControlOrMeta+V")
    button(page, "Settings").press("ControlOrMeta+V")  # from outside the box too
    expect(page.locator("#attachments .name")).to_have_text(["image.png"] * 2)
    expect(page.get_by_label("Message")).to_have_value("Words. Words. ")


def test_a_file_that_cannot_be_sent_holds_the_question_back_and_takes_its_error_with_it(page):
    write(page, "Compare.", file("notes.txt", b"words", "text/plain"), file("large.png", b"?" * 750_001))
    expect(page.get_by_role("alert")).to_have_text(
        "notes.txt cannot be sent. This is not an image, a clip or a PDF."
    )
    expect(page.locator(".faulty").last).to_contain_text("Too large to send (751 kB; at most 750 kB).")
    expect(page.locator(".turn")).to_have_count(0)
    button(page, "Remove large.png").click()
    expect(page.get_by_role("alert")).to_be_visible()
    button(page, "Remove notes.txt").click()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_refusal_keeps_the_text_and_the_files_and_its_error_goes_with_the_file(page):
    ask(page, "Compare.", picture("good.png"), file("broken.png", b"?" * 100))
    expect(page.get_by_role("alert")).to_have_text(re.compile("^broken.png: .*format"))
    expect(page.get_by_label("Message")).to_have_value("Compare.")
    expect(page.locator("#attachments .name")).to_have_text(["good.png", "broken.png"])
    expect(page.locator(".faulty")).to_have_text(re.compile("broken.pngThe data are .*format"))

    button(page, "Remove broken.png").click()
    expect(page.get_by_role("alert")).to_be_hidden()
    button(page, "Send").click()
    expect(page.locator("figure .name")).to_have_text(["good.png"])
    expect(page.locator(".turn")).to_have_count(1)


def test_the_pages_of_a_pdf_are_shown_and_only_the_chosen_are_sent(page):
    attach(
        page, pdf(pdf_bytes([PIL.Image.fromarray(counter_frame(number)) for number in range(1, 13)], dpi=20))
    )
    expect(page.locator("#attachments")).to_contain_text("PDF · 10 of 12 pages")
    assert [read_counter(pixels(page.locator(".sheet").nth(index))) for index in (1, 11)] == [2, 12]
    pages = page.get_by_label("Pages", exact=True)
    for typed, complaint in (
        ("some", "Cannot read “some”."),
        ("5-3, 1", "“5-3” runs backwards."),
        ("1, 99", "There is no page 99."),
        ("0-2", "There is no page 0."),
        ("1, -", "Cannot read “-”."),
    ):
        pages.fill(typed)
        expect(page.locator(".faulty")).to_contain_text(complaint)
    write(page, "Compare.")
    expect(page.get_by_role("alert")).to_contain_text("report.pdf cannot be sent. Cannot read")
    button(page, "All").click()
    expect(page.locator("#attachments")).to_contain_text("PDF · 12 pages")
    expect(pages).to_have_value("1-12")
    button(page, "None").click()
    expect(page.locator(".faulty")).to_contain_text("Choose at least one page.")
    pages.fill("2-3, 12-")
    page.get_by_label("Page 1", exact=True).press("ArrowRight")
    page.keyboard.press("Space")
    expect(pages).to_have_value("3, 12")

    ask(page, "Compare.")
    expect(page.locator("figure .name")).to_have_text(["report.pdf, page 3", "report.pdf, page 12"])
    assert [read_counter(pixels(seen)) for seen in page.get_by_role("img", name="Tiles").all()] == [3, 12]


def test_every_page_of_a_tiff_is_sent(page):
    ask(page, "Compare.", tiff(3))
    expect(page.locator("figure .name")).to_have_text([f"scan.tiff, page {number}" for number in (1, 2, 3)])
    assert [read_counter(pixels(seen)) for seen in page.get_by_role("img", name="Tiles").all()] == [1, 2, 3]


def test_a_double_click_removes_one_file(page):
    attach(page, picture("a.png"), picture("b.png"), picture("c.png"))
    button(page, "Remove a.png").dblclick(delay=50)
    expect(page.locator("#attachments .name")).to_have_text(["b.png", "c.png"])


def test_a_password_is_asked_for_until_it_is_right_and_never_lands_in_the_message(page):
    write(page, "Read it.", pdf(locked_pdf(), "locked.pdf"), pdf(b"%PDF-1.4 and no more", "damaged.pdf"))
    expect(page.get_by_role("alert")).to_have_text("locked.pdf cannot be sent. The PDF needs a password.")
    expect(page.locator(".faulty").last).to_contain_text("Cannot read the PDF")
    field, tray = page.get_by_label("Password"), page.locator("#attachments")
    ways = [lambda: page.keyboard.press("Enter"), button(page, "Unlock").click, button(page, "Send").click]
    for number, enter in enumerate(ways):
        expect(field).to_be_focused()
        page.keyboard.type(f"wrong {number}")
        with page.expect_response("**/render/pages"):
            enter()
        expect(tray).to_contain_text("The PDF's password is wrong.")
        expect(button(page, "Send")).to_be_visible()
    page.keyboard.type(f"{PASSWORD}\n")
    expect(tray).to_contain_text("PDF · 1 page")
    expect(page.get_by_label("Message")).to_have_value("Read it.")
    expect(page.get_by_label("Message")).to_be_focused()
    button(page, "Remove damaged.pdf").click()
    ask(page, "Read it.")
    expect(page.locator("figure .name")).to_have_text(["locked.pdf, page 1"])
