"""`foveal ask`"""

import os
from typing import Any

import click

from foveal.cli.flags import answer_flags, engine_flags
from foveal.sampling_params import SamplingParams


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.argument("question")
@answer_flags
@engine_flags
def ask(
    files: tuple[str, ...],
    question: str,
    model: str,
    max_tokens: int,
    temperature: float,
    system: str | None,
    **options: Any,
) -> None:
    """Answers a question about images or videos, given as files or URLs, or about PDF files."""
    if os.path.isfile(question):  # noqa: PTH113 - Path fails on long text
        raise click.UsageError(f"{question} is a file; put a question after it.")
    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)

    from foveal.cli.dialogue import Dialogue, media_parts
    from foveal.engine.llm import LLM

    media = media_parts(files)
    with LLM(model, **options) as llm:
        Dialogue(llm, params, system).ask(media, question)
