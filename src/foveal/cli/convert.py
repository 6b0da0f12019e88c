"""`foveal convert`"""

from typing import Any

import click

from foveal.cli.flags import PARTLY_DONE, EngineCommand, engine_flags, page_flags, replica_flags
from foveal.conversion import DEFAULT_MODEL, FORMATS, HEADERS, TEXT_SOURCES
from foveal.documents import MAX_TOKENS
from foveal.utils.notices import logger


@click.command(cls=EngineCommand)
@click.argument("inputs", nargs=-1, required=True, metavar="FILE_OR_FOLDER...")
@click.option("-o", "--output-folder", required=True, help="Write a file for each document here.")
@click.option("--to", default="md", type=click.Choice(FORMATS), show_default=True, help="Write this format.")
@page_flags
@click.option(
    "--text-source",
    default="auto",
    type=click.Choice(TEXT_SOURCES),
    show_default=True,
    help="With auto, a PDF's own characters are used where they are sound. With model, it reads every word.",
)
@click.option(
    "--headers",
    default="auto",
    type=click.Choice(HEADERS),
    show_default=True,
    help="With auto, page numbers and running lines are left out. With drop, all headers and footers are.",
)
@click.option("--report", metavar="FILE", help="Write a JSON line for each page here, or with - to stdout.")
@click.option("-m", "--model", default=DEFAULT_MODEL, show_default=True, help="Load this model.")
@click.option("--prompt", help="Ask this about each page. By default, it asks for DocTags or Markdown.")
@click.option(
    "--max-tokens",
    type=click.IntRange(min=1),
    help=f"End a page after this many tokens.  [default: {MAX_TOKENS}]",
)
@replica_flags
@engine_flags
@click.pass_context
def convert(context: click.Context, /, **arguments: Any) -> None:
    """Converts PDFs, TIFFs and images to Markdown, HTML or JSON. The same command resumes.

    It exits with 3 if a document failed, or if a page needs to be checked.
    """
    from tqdm.contrib.logging import logging_redirect_tqdm

    from foveal.conversion import job

    try:
        with logging_redirect_tqdm([logger]):
            results = job.convert(**arguments)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("The same command resumes the job.")
        raise
    context.exit(PARTLY_DONE if any(each.error or each.incomplete_pages for each in results) else 0)
