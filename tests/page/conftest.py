import json
import shutil

import pytest

from tests.page.browser import KEY, LONGER, MAX_BODY_BYTES, PATIENCE_MS, expect, sync_api, visit, watched
from tests.support.server import serving

MARKS = {"<row_6_col_5>": "<think>", "<row_6_col_6>": "</think>"}


@pytest.fixture(scope="session")
def url(tiny_smolvlm, tmp_path_factory):
    """Its model can think, since two tokens that no small image needs become the marks."""
    model = shutil.copytree(tiny_smolvlm, tmp_path_factory.mktemp("page") / "model")
    tokenizer = json.loads((file := model / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        if token["content"] in MARKS:
            token["special"] = False
    text = json.dumps(tokenizer)
    for unused, mark in MARKS.items():
        text = text.replace(unused, mark)
    file.write_text(text)
    flags = ["--api-key", KEY, "--served-model-name", "tiny", "--max-body-bytes", MAX_BODY_BYTES]
    with serving(model, *flags, "--reasoning-parser", "qwen3", "--hf-overrides", LONGER) as base:
        yield base


@pytest.fixture(scope="package")
def tab():
    """Shared, since each is slow to start, and the page stores nothing.

    It must not outlive this package, as Playwright keeps an event loop running in the tests' thread.
    """
    if not sync_api:
        pytest.skip("the page's tests need: pip install playwright")
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip(
            "the page's tests need `chromium` on PATH: on Debian, run `apt-get install chromium`; "
            "elsewhere, run `playwright install chromium` and link its executable under that name"
        )
    expect.set_options(timeout=PATIENCE_MS)
    with sync_api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=executable, args=["--disable-gpu", "--disable-quic"]
        )
        context = chromium.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()
        chromium.close()


@pytest.fixture
def blank_page(tab):
    with watched(tab):
        yield tab


@pytest.fixture
def page(blank_page, url):
    """The browser adds the key itself, so to the page this is a server that needs none."""
    blank_page.set_extra_http_headers({"Authorization": f"Bearer {KEY}"})
    visit(blank_page, url)
    return blank_page
