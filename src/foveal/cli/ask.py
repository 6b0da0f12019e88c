"""`foveal ask`"""

import os
from contextlib import closing
from typing import Any

import click

from foveal.cli.flags import EngineCommand, answer_flags, engine_flags, page_flags, schema_flag, server_flags


@click.command(cls=EngineCommand)
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.argument("question")
@schema_flag
@answer_flags
@page_flags
@server_flags
@engine_flags
def ask(files: tuple[str, ...], question: str, json_schema: object, **options: Any) -> None:
    """Answers a question about images, videos and PDFs, given as files or URLs, or about text files."""
    if os.path.isfile(question):  # noqa: PTH113 - Path fails on long text
        raise click.UsageError(f"{question} is a file; put a question after it.")

    from foveal.cli.dialogue import Setup

    setup = Setup(options, json_schema)
    attached = setup.attach(files)
    with closing(setup.open()) as dialogue:
        dialogue.ask(attached, question)
