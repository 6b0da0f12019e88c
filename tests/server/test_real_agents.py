"""Codex CLI and Claude Code from npm, against a scripted Qwen3.5 on loopback.

Each has an empty home, and its telemetry and updates are off. All other addresses lead to a proxy that
passes nothing on, and a test fails if that is asked.
"""

import os
import select
import shutil
import socket
import subprocess
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import pytest

from foveal.core.step import Sample
from foveal.worker import model_runner
from tests.server.client import served
from tests.server.test_agents import call_of
from tests.support.families import save_family
from tests.support.installs import run
from tests.support.media_fixtures import card, image_bytes
from tests.support.shared import shared_file

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")]
PACKAGES = "@openai/codex@0.177.4", "@anthropic-ai/claude-code@2.1.358"
ANSWER = "It is a test card."
CODEX_CONFIG = """
model = "tiny"
model_provider = "foveal"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false }}

[model_providers.foveal]
name = "foveal"
base_url = "{url}/v1"
"""
CLAUDE_QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_AUTOUPDATER",
)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    run("npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *PACKAGES)
    yield folder / "node_modules/.bin"
    shutil.rmtree(folder)  # They take most of a gigabyte.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each character is a token, so the agents' instructions need a long context."""
    template = shared_file("checkpoints/Qwen3.5-0.8B/chat_template.jinja").read_text()
    folder = save_family(tmp_path_factory.mktemp("qwen"), "qwen3.5")
    longer = {"max_position_embeddings": 2**17}
    with served(folder, max_model_len=2**17, hf_overrides=longer, chat_template=template) as client:
        yield client


@pytest.fixture
def agent(programs, tmp_path):
    """Runs one in a folder with a picture, and gives what it printed."""
    (tmp_path / "work").mkdir()
    (tmp_path / "work/card.png").write_bytes(image_bytes(card()))

    def printed_by(name, *arguments, **variables):
        with socket.create_server(("127.0.0.1", 0)) as proxy:
            names = "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy"
            variables |= dict.fromkeys(names, f"http://127.0.0.1:{proxy.getsockname()[1]}")
            variables |= {"NO_PROXY": "127.0.0.1", "PATH": os.environ["PATH"], "HOME": str(tmp_path)}
            options = {"cwd": tmp_path / "work", "stdin": subprocess.DEVNULL, "timeout": 300}
            printed = run(programs / name, *arguments, env=variables, **options)
            assert not select.select([proxy], [], [], 0)[0], "it tried to reach another host"
        return printed

    return printed_by


@contextmanager
def playing(server, *turns):
    """The model says the next of `turns` after each tool's result. Yields the requests."""
    tokenizer, add, requests, ids = server.service.llm.get_tokenizer(), server.core.add, [], []

    def begin(request):
        requests.append(request)
        turn = turns[request.prepared.text.count("<tool_response>")]
        ids[:] = [*tokenizer.encode(turn, False), tokenizer.eos_token_id]
        add(request)

    with (
        mock.patch.object(server.core, "add", begin),
        mock.patch.object(model_runner, "sample", lambda _, d: Sample(ids[min(d.generated, len(ids) - 1)])),
    ):
        yield requests


def check_that_only_new_turns_were_computed(requests):
    for before, after in pairwise(requests):
        assert after.sequences[0].cached_tokens > len(before.prepared.prompt.token_ids) - 64


def test_codex_calls_a_namespaces_function_and_views_an_image(server, agent, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=str(server.base_url).rstrip("/")))
    turns = call_of("goals__get_goal"), "Let me look.\n\n" + call_of("view_image", path="card.png"), ANSWER
    with playing(server, *turns) as requests:
        assert agent("codex", "exec", "--skip-git-repo-check", "What is card.png?").strip() == ANSWER
    assert [len(request.prepared.media) for request in requests] == [0, 0, 1]
    assert '"goal"' in requests[1].prepared.text.rpartition("<tool_response>")[2]
    check_that_only_new_turns_were_computed(requests)


def test_claude_code_loads_a_tool_and_reads_an_image(server, agent, tmp_path):
    turns = (
        "I need a tool.\n</think>\n\n" + call_of("ToolSearch", query="select:WebFetch"),
        "These thoughts never end.\n" + call_of("Read", file_path=tmp_path / "work/card.png"),
        "I see.\n</think>\n\n" + ANSWER,
    )
    variables = {
        "ANTHROPIC_BASE_URL": str(server.base_url).rstrip("/"),
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "ANTHROPIC_MODEL": "tiny",
        "ENABLE_TOOL_SEARCH": "true",
        **dict.fromkeys(CLAUDE_QUIET, "1"),
    }
    with playing(server, *turns) as requests:
        assert agent("claude", "-p", "What is card.png?", **variables).strip() == ANSWER
    assert [len(request.prepared.media) for request in requests] == [0, 0, 1]
    assert "The tool WebFetch is available." in requests[1].prepared.text
    check_that_only_new_turns_were_computed(requests)
