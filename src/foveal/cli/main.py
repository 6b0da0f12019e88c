"""The entry point. It imports next to nothing until it is ready for Ctrl-C."""

import atexit
import gc
import sys

from foveal.cli.interrupts import ending_on_interrupt


def main() -> None:
    # The imports make 250,000 objects that stay, and frequent collections among them slow the start.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # Python's last collections would walk them too.
    with ending_on_interrupt():
        from foveal.cli.commands import run

        sys.exit(run())
