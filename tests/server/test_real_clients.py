"""LangChain, LiteLLM and MinerU's client, in an environment of their own, against a server on loopback."""

import json
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests.server.client import image, picture, question, said
from tests.support.installs import new_environment

pytestmark = pytest.mark.slow
CLIENTS = "langchain-openai==1.8.11", "litellm==1.114.2", "mineru-vl-utils==2.0.7"
_FETCHED = "MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"
OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in _FETCHED} | {"LANGSMITH_TRACING": "false"}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("clients"), *CLIENTS) / "python"


@pytest.fixture
def run(server, python, tmp_path):
    def found_by(client):
        script, url = Path(__file__).with_name("real_clients.py"), str(server.base_url).rstrip("/")
        printed = subprocess.check_output(
            [python, "-P", script, client, url, picture()], env=OFFLINE, cwd=tmp_path
        )
        return json.loads(printed.splitlines()[-1])

    return found_by


@pytest.mark.parametrize(
    ("client", "too_long"), [("langchain", "ContextOverflowError"), ("litellm", "ContextWindowExceededError")]
)
def test_it_needs_only_the_url(server, run, client, too_long):
    found = run(client)
    messages = [{"role": "system", "content": "Be brief."}, *said(image(), "What?")]
    assert set(found["texts"]) == {server.text(question(messages=messages, max_tokens=4))}
    for click in found["clicks"]:
        assert click in [
            {"side": side, "twice": twice} for side in ("left", "right") for twice in (True, False)
        ]
    assert (found["served"], found["cut"]) == ([4, 4], ["", [], "length"])
    assert too_long in found["too long"]
    (expected,) = server.ask({"input": "Hello"}, "/v1/embeddings")["data"]
    assert found["embedding"] == pytest.approx(expected["embedding"])


def test_minerus_ban_is_honoured(server, run):
    with mock.patch.object(server.core, "add", wraps=server.core.add) as add:
        free, held = run("mineru")
    assert [call.args[0].params.extra_args for call in add.call_args_list] == [
        {"no_repeat_ngram_size": size} for size in (0, 1)
    ]
    assert free != held
