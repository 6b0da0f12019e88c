"""The entry point. It imports next to nothing until it is ready for Ctrl-C."""

import sys

from foveal.cli.interrupts import ending_on_interrupt


def main() -> None:
    with ending_on_interrupt():
        from foveal.cli.commands import run

        sys.exit(run())
