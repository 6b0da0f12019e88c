"""The entry point, where every failure becomes one line."""

import logging
import os
import sys

import click

from foveal.cli.ask import ask
from foveal.cli.bench import bench
from foveal.cli.chat import chat
from foveal.cli.run_batch import run_batch
from foveal.cli.serve import serve
from foveal.cli.verify import verify
from foveal.errors import FovealError
from foveal.notices import logger

_INTERRUPTED = 130


@click.group(
    commands=[ask, bench, chat, run_batch, serve, verify],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="foveal")
def cli() -> None:
    """Runs vision-language models."""


def main() -> None:
    debugging = bool(os.environ.get("FOVEAL_DEBUG"))
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("foveal: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debugging else logging.INFO)
    try:
        sys.exit(cli(prog_name="foveal", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", _INTERRUPTED)
    except Exception as error:
        if debugging:
            raise
        expected = isinstance(error, FovealError | OSError)
        _fail(str(error) if expected else f"{error!r} (FOVEAL_DEBUG=1 shows the traceback)", 1)


def _fail(message: str, status: int) -> None:
    click.echo(f"foveal: {' '.join(message.split())}", err=True)
    sys.exit(status)
