"""New environments, and clones to install into them."""

import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr
    return result.stdout


def new_environment(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", *requirements)
    return folder / "bin"


def cloned(folder):
    """At the last commit."""
    run("git", "clone", CHECKOUT, folder / "clone")
    return folder / "clone"
