"""`foveal run-batch`"""

from contextlib import closing
from typing import Any

import click

from foveal.cli.flags import (
    DEFAULT_EMBEDDER,
    PARTLY_DONE,
    EngineCommand,
    answer_flags,
    engine_flags,
    lora_flag,
    page_flags,
    replica_flags,
    schema_flag,
)
from foveal.utils.notices import logger


@click.command("run-batch", cls=EngineCommand, context_settings={"allow_extra_args": True})
@click.option(
    "-i",
    "--input-file",
    required=True,
    help="Read OpenAI batch requests or, with --prompt or --embed, a folder, a quoted pattern or a file.",
)
@click.option("-o", "--output-file", required=True, help="Write JSON Lines here, or resume the job here.")
@click.option("--prompt", help="Ask this about each image, clip and page, with the LoRA adapter if any.")
@click.option("--embed", is_flag=True, help=f"Embed each image and page, by default with {DEFAULT_EMBEDDER}.")
@schema_flag
@answer_flags
@page_flags
@click.option("--retry-failed", is_flag=True, help="Also run the rows again that have an error.")
@click.option("--served-model-name", multiple=True, help="Let lines give these names as their model.")
@lora_flag
@replica_flags
@engine_flags
@click.pass_context
def run_batch(context: click.Context, /, **arguments: Any) -> None:
    """Answers a file of requests, or one question about many files. The same command resumes.

    It exits with 3 if some rows have an error, or if a folder could not be listed.
    """
    if context.args:
        raise click.UsageError(f"{context.args[0]} is an extra argument. Put a glob pattern in quotes.")
    if arguments["embed"] and context.get_parameter_source("model") is click.core.ParameterSource.DEFAULT:
        arguments["model"] = DEFAULT_EMBEDDER

    from tqdm.contrib.logging import logging_redirect_tqdm

    from foveal.batch import job

    with logging_redirect_tqdm([logger]), closing(job.run_batch(**arguments)) as records:
        try:
            while True:
                next(records)
        except StopIteration as end:
            context.exit(PARTLY_DONE if end.value else 0)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("The same command resumes the job.")
            raise
