"""`foveal ask`"""

import os
from contextlib import closing
from typing import Any

import click

from foveal.cli.flags import EngineCommand, answer_flags, engine_flags


@click.command(cls=EngineCommand)
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.argument("question")
@answer_flags
@engine_flags
def ask(files: tuple[str, ...], question: str, **options: Any) -> None:
    """Answers a question about images or videos, given as files or URLs, or about PDF files."""
    if os.path.isfile(question):  # noqa: PTH113 - Path fails on long text
        raise click.UsageError(f"{question} is a file; put a question after it.")

    from foveal.cli.dialogue import Dialogue, media_parts

    media = media_parts(files)
    with closing(Dialogue(**options)) as dialogue:
        dialogue.ask(media, question)
