"""The entry point. It imports next to nothing until it is ready for Ctrl-C."""

import gc
import sys

from foveal.cli.interrupts import ending_on_interrupt


def main() -> None:
    # Imports make most of a million objects that stay, and collecting among them took a fifth of the start.
    gc.set_threshold(50_000)
    with ending_on_interrupt():
        from foveal.cli.commands import run

        sys.exit(run())
