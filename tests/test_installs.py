"""Each way to install, into a new environment that has only the declared dependencies."""

import os
import re
import tomllib
from pathlib import Path

import httpx
import pytest

from tests.support.engines import noise
from tests.support.hub import MODEL, hub_environment, mock_hub
from tests.support.installs import CHECKOUT, cloned, new_environment, run
from tests.support.server import server_process

pytestmark = pytest.mark.slow
TORCH = "torch==2.13.0"  # the other tests run beside 2.14
_FOR_THE_SAMPLE = ["jsonschema", "openai", "peft", "torchvision", "transformers"]
_SAMPLE_OF_TESTS = [
    *(
        f"tests/server/test_{name}.py"
        for name in ("chat", "connections", "files", "guards", "limits", "refusals", "tools")
    ),
    "tests/conversion/test_convert.py",
    "tests/engine/test_structured_outputs.py",
    "tests/models/test_folders.py",
]


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributions")
    run(new_environment(folder / "venv", "build") / "pyproject-build", "-o", folder, cloned(folder))
    return folder


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz", "git"])
def test_it_answers_and_serves_its_page(pattern, distributions, tiny_smolvlm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = f"git+{CHECKOUT.as_uri()}" if pattern == "git" else next(distributions.glob(pattern))
    foveal = new_environment(tmp_path / "venv", TORCH, source) / "foveal"
    assert any(tmp_path.glob("venv/lib/*/site-packages/foveal/py.typed"))
    assert any(tmp_path.glob("venv/lib/*/site-packages/foveal-*/licenses/LICENSE"))
    check_commands(foveal, distributions / "clone", tiny_smolvlm, monkeypatch)


def check_commands(foveal, clone, tiny_smolvlm, monkeypatch):
    noise().save("noise.png")
    monkeypatch.setenv("FOVEAL_BACKEND", "portable")  # which fails if the extension is missing
    with mock_hub(tiny_smolvlm) as hub:
        environment = os.environ | hub_environment(hub.url, Path.cwd() / "home")
        answer = run(
            foveal, "ask", "noise.png", "What?", "--model", MODEL, "--max-tokens", 8, env=environment
        )
    assert answer.strip()

    with server_process(tiny_smolvlm, command=[foveal, "serve"]) as (_, url):
        page = clone / "src/foveal/server/page"
        assert re.search("<title>.*foveal", httpx.get(url).text)
        for file in page.glob("*.[!h]*"):
            assert httpx.get(f"{url}/page/{file.name}").content == file.read_bytes()
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "ignore_eos": True}
        assert httpx.post(f"{url}/v1/chat/completions", json=body).json()["usage"]["completion_tokens"] == 2


def lowest(*requirements):
    return [re.sub(r">=([^,]+).*", r"==\1", each) for each in requirements]


def test_every_lower_bound_is_true(tiny_smolvlm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clone = cloned(tmp_path)
    settings = tomllib.loads((clone / "pyproject.toml").read_text())
    needed, extras = settings["project"]["dependencies"], settings["project"]["optional-dependencies"]
    tools = [each for each in extras["dev"] if re.match(r"(pytest|hypothesis)>", each)]
    programs = new_environment(
        tmp_path / "venv", *lowest(*needed, *settings["build-system"]["requires"], *tools)
    )
    install = programs / "pip", "install", "--no-compile"
    test = programs / "pytest", "-q", "-m", "not slow and not real_weights"
    run(*install, "--no-build-isolation", "--no-deps", clone)
    run(*test, "tests/media", cwd=clone)
    check_commands(programs / "foveal", clone, tiny_smolvlm, monkeypatch)
    monkeypatch.delenv("FOVEAL_BACKEND")

    # The other tests need transformers and OpenAI's client, for which pip raises a few packages.
    torch = [each for each in needed if each.startswith("torch")]
    run(*install, *lowest(*torch, *extras["documents"]), *_FOR_THE_SAMPLE)
    run(*test, *_SAMPLE_OF_TESTS, cwd=clone)
    run(*install, *lowest(*extras["verify"]))  # which raises PyTorch too
    run(*test, "tests/verify", cwd=clone)
