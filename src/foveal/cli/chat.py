"""`foveal chat`"""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import click

from foveal.cli.flags import EngineCommand, answer_flags, engine_flags, page_flags, server_flags
from foveal.errors import FovealError, RequestError
from foveal.utils.notices import logger

_HELP = "/attach FILE... adds files to your next message, /clear starts over, and /quit or Ctrl-D ends."


@click.command(cls=EngineCommand, epilog=_HELP)
@click.argument("files", nargs=-1, metavar="[FILE]...")
@answer_flags
@page_flags
@server_flags
@engine_flags
def chat(files: tuple[str, ...], **options: Any) -> None:
    """Holds a conversation. Files named here go with the first message."""

    from foveal.cli.dialogue import Setup

    setup = Setup(options)
    attached = setup.attach(files)
    dialogue = click.get_current_context().with_resource(closing(setup.open()))
    for line in _lines():
        command, _, rest = line.partition(" ")
        try:
            if command in ("/quit", "/exit"):
                return
            if command == "/attach":
                attached += setup.attach(_file_names(rest.strip()))
                logger.info("%d attached.", len(attached))
            elif command == "/clear":
                dialogue.clear()
                attached = []
            elif command.startswith("/") and command[1:].isalpha():
                logger.info(_HELP)
            else:
                dialogue.ask(attached, line)
                attached = []
        except FovealError as error:
            logger.error("%s%s", error, " Files stay attached until /clear." if attached else "")
        except KeyboardInterrupt:
            logger.info("stopped; that turn is forgotten.")


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - gives input() editing and history
        logger.info(_HELP)
    with suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line


def _file_names(text: str) -> list[str]:
    """One name as it is, spaces and all, or several, quoted as a terminal quotes dropped files."""
    try:
        names = [text] if os.path.isfile(text) else shlex.split(text)  # noqa: PTH113 - Path fails on long text
    except ValueError as error:
        raise RequestError(f"/attach: {error}.") from error
    if not names:
        raise RequestError("/attach needs a file.")
    return names
