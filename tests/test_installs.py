"""Each way to install, into a new environment that has only the declared dependencies."""

import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.engines import noise
from tests.support.server import server_process

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[1]
TORCH = "torch==2.13.0"  # the other tests run beside 2.14


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def new_environment(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", *requirements)
    return folder / "bin"


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """Of the last commit."""
    folder = tmp_path_factory.mktemp("distributions")
    run("git", "clone", CHECKOUT, folder / "clone")
    run(new_environment(folder / "venv", "build") / "pyproject-build", "-o", folder, folder / "clone")
    return folder


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz", "git"])
def test_it_answers_and_serves_its_page(pattern, distributions, tiny_smolvlm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = f"git+{CHECKOUT.as_uri()}" if pattern == "git" else next(distributions.glob(pattern))
    foveal = new_environment(tmp_path / "venv", TORCH, source) / "foveal"
    assert any(tmp_path.glob("venv/lib/*/site-packages/foveal/py.typed"))
    assert any(tmp_path.glob("venv/lib/*/site-packages/foveal-*/licenses/LICENSE"))

    noise().save("noise.png")
    monkeypatch.setenv("FOVEAL_BACKEND", "portable")  # which fails if the extension is missing
    answer = run(foveal, "ask", "noise.png", "What?", "--model", tiny_smolvlm, "--max-tokens", 8)
    assert answer.strip()

    with server_process(tiny_smolvlm, command=[foveal, "serve"]) as (_, url):
        page = distributions / "clone/src/foveal/server/page"
        assert re.search("<title>.*foveal", httpx.get(url).text)
        for file in page.glob("*.[!h]*"):
            assert httpx.get(f"{url}/page/{file.name}").content == file.read_bytes()
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "ignore_eos": True}
        assert httpx.post(f"{url}/v1/chat/completions", json=body).json()["usage"]["completion_tokens"] == 2
