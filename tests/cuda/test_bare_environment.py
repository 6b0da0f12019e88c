"""`make test-gpu`, in an environment that has PyTorch and what docs/gpu.md lists, and no network."""

import os
import re
import shlex
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.installs import cloned, new_environment, run

_ABSENT = ("av", "fastapi", "pypdfium2", "ray", "num2words", "gguf", "openai")
_TRANSFORMERS = "transformers==5.17.*"  # as old as on machines that come with PyTorch


def _link_installed(name, target, extras=()):
    """A distribution of this environment and those that it needs, which saves gigabytes of downloads."""
    distribution = metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (target / top).exists():
            (target / top).symlink_to(distribution.locate_file(top))
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            _link_installed(needed.name, target, needed.extras)


def _recipe(checkout, python):
    lines = re.search(r"^test-gpu:\n((?:\t.+\n)+)", (checkout / "Makefile").read_text(), re.MULTILINE)[1]
    return [shlex.split(line) for line in lines.replace("$(PYTHON)", str(python)).splitlines()]


def test_the_gpu_tests_import_none_of_the_absent_packages(pytestconfig):
    _, (_, _, _, *arguments), _ = _recipe(pytestconfig.rootpath, "python")
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({_ABSENT})); sys.exit(pytest.main())"
    found = run(sys.executable, "-c", script, "--collect-only", "-q", *arguments, cwd=pytestconfig.rootpath)
    assert "test_own_layers.py::" in found


@pytest.mark.slow
def test_the_gpu_tests_start_without_the_servers_and_the_decoders_packages(tmp_path):
    clone, programs = cloned(tmp_path), new_environment(tmp_path / "venv", "packaging")
    python = programs / "python"
    _link_installed("torchvision", next(tmp_path.glob("venv/lib/*/site-packages")))
    listed = re.findall(r"^pip install (.+)", (clone / "docs/gpu.md").read_text(), re.MULTILINE)[-2:]
    run(programs / "pip", "install", "--no-compile", _TRANSFORMERS, *" ".join(listed).split())
    run(python, "-c", f"from importlib.util import find_spec; assert not any(map(find_spec, {_ABSENT}))")

    install, test, benchmark = _recipe(clone, python)
    offline = {"cwd": clone, "env": os.environ | {"PIP_NO_INDEX": "1", "HF_HUB_OFFLINE": "1"}}
    run(*install, **offline)
    assert re.search(r"\d{2,} skipped", run(*test, **offline))  # for want of a GPU, which is hidden
    assert subprocess.run(benchmark, capture_output=True, text=True, **offline).stderr.endswith("to time.\n")

    # Some of them under Triton's interpreter: an answer, and each family's tower without num2words.
    chosen = "tests/cuda", "-k", "test_an_adapter_is_not_lost or test_a_tower_and_its_graphs_go"
    assert "6 passed" in run(python, "-m", "pytest", "-m", "triton", *chosen, **offline)
