"""Docling's own client, in an environment of its own, against a server on loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from foveal.conversion import DEFAULT_MODEL
from tests.support.server import serving
from tests.support.shared import shared_file

pytestmark = [pytest.mark.slow, pytest.mark.real_weights]
CLIENT = "docling-slim[convert-core,format-pdf-pypdfium2]==2.151.1", "packaging"  # which it does not declare
EXAMPLE = Path(__file__).parents[2] / "examples/docling_client.py"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def test_it_gets_a_page_with_its_table(tmp_path):
    source = shared_file("documents/paper-table.pdf")
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    subprocess.run([tmp_path / "bin/pip", "install", "--quiet", "--no-compile", *CLIENT], check=True)
    with serving(DEFAULT_MODEL) as url:
        command = [tmp_path / "bin/python", EXAMPLE, source, url]
        markdown = subprocess.run(command, env=OFFLINE, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "## 5.1 Hyper Parameter Optimization" in markdown
    assert any(line.startswith("|") and "0.965" in line for line in markdown.splitlines())
