"""The commands together, where every failure becomes one line."""

import logging
import os
from typing import Any

import click

from foveal.cli.ask import ask
from foveal.cli.bench import bench
from foveal.cli.chat import chat
from foveal.cli.convert import convert
from foveal.cli.download import download
from foveal.cli.models import models, pointers
from foveal.cli.run_batch import run_batch
from foveal.cli.serve import serve
from foveal.cli.verify import verify
from foveal.cli.watch import watch
from foveal.errors import FovealError
from foveal.utils.notices import escaped, logger
from foveal.utils.shortages import shortage_behind


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:  # click would print an empty line for it
            raise click.Abort from interrupt


class _Indenting(logging.Formatter):
    """A traceback may quote a client, whose text must not pass for a line of the log, or steer a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).split("\n")
        return "\n    ".join(
            "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines
        )


@click.group(
    cls=_Group,
    commands=[ask, bench, chat, convert, download, models, run_batch, serve, verify, watch, *pointers()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="foveal")
def cli() -> None:
    """Runs vision-language models."""


def run() -> int:
    """Gives the exit status, or raises KeyboardInterrupt."""
    debugging = bool(os.environ.get("FOVEAL_DEBUG"))
    handler = logging.StreamHandler()
    handler.setFormatter(_Indenting("foveal: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debugging else logging.INFO)
    try:
        return cli(prog_name="foveal", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except Exception as error:
        if interrupt := _interrupt_behind(error):
            raise interrupt from None
        if debugging:
            raise
        return _fail(_cause(error), 1)


def _interrupt_behind(error: BaseException | None) -> KeyboardInterrupt | None:
    """Code that Ctrl-C cuts short may raise an error of its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error


def _cause(error: Exception) -> str:
    if not isinstance(error, FovealError) and shortage_behind(error) == "memory":
        return "There is not enough memory."
    if isinstance(error, FovealError | OSError):
        return str(error)
    return f"{error!r} (FOVEAL_DEBUG=1 shows the traceback)"


def _fail(message: str, status: int) -> int:
    click.echo(f"foveal: {escaped(' '.join(message.split()))}", err=True)
    return status
