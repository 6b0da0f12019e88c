"""The real `foveal serve`, in a forked process whose log a test can read."""

import json
import re
from contextlib import contextmanager

from tests.server.client import Client
from tests.support.processes import started
from tests.support.server import wait_until

_OF_A_REQUEST = "foveal: time="


def ready_url(command):
    def find():
        assert command.process.is_alive(), command.lines
        return [line.split()[-1] for line in command.lines if line.startswith("foveal: Ready")]

    return wait_until(find)[0]


@contextmanager
def command_serving(model, *flags, first=None):
    with (
        started("serve", model, "--port", 0, *flags, first=first) as command,
        Client(ready_url(command)) as client,
    ):
        yield command, client


def notices(command):
    """What it has said since it was ready, apart from the lines for requests."""
    lines = [line for line in command.lines if not line.startswith(_OF_A_REQUEST)]
    return lines[next(i for i, line in enumerate(lines) if line.startswith("foveal: Ready")) + 1 :]


def entries(lines):
    """The fields of each request's line."""
    found = (
        re.findall(r'(\w+)=("(?:\\.|[^"])*"|\S+)', line) for line in lines if line.startswith(_OF_A_REQUEST)
    )
    return [{name: json.loads(text) if text[0] == '"' else text for name, text in pairs} for pairs in found]
