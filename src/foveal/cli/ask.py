"""`foveal ask`"""

import os
from contextlib import closing
from typing import Any

import click

from foveal.cli.flags import EngineCommand, answer_flags, engine_flags, page_flags


@click.command(cls=EngineCommand)
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.argument("question")
@answer_flags
@page_flags
@engine_flags
def ask(
    files: tuple[str, ...], question: str, pages: str | None, password: str | None, **options: Any
) -> None:
    """Answers a question about images or videos, given as files or URLs, or about PDF and TIFF files."""
    if os.path.isfile(question):  # noqa: PTH113 - Path fails on long text
        raise click.UsageError(f"{question} is a file; put a question after it.")

    from foveal.batch.pdf_options import pages_and_password, with_pdf_options
    from foveal.cli.dialogue import Dialogue, media_parts

    options = with_pdf_options(options, pages=pages, password=password)
    media = media_parts(files, *pages_and_password(options))
    with closing(Dialogue(**options)) as dialogue:
        dialogue.ask(media, question)
