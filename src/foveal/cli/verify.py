"""`foveal verify`"""

from importlib.util import find_spec
from typing import Any

import click

from foveal.cli.flags import EngineCommand, engine_flags
from foveal.options.engine import EngineConfig
from foveal.utils.notices import escaped


@click.command(cls=EngineCommand)
@click.argument("model")
@click.argument("files", nargs=-1, metavar="[FILE]...")
@engine_flags
def verify(model: str, files: tuple[str, ...], **options: Any) -> None:
    """Compares a model with transformers: token ids, pixels, vision features and logits.

    Without a FILE, it draws a picture and a clip of its own. It exits with 1 on a mismatch.
    """
    if missing := [name for name in ("transformers", "torchvision") if find_spec(name) is None]:
        raise click.ClickException(f'verify needs {" and ".join(missing)}: pip install "foveal[verify]"')
    config = EngineConfig.from_options(model, options)

    from foveal.cli.attachments import medium
    from foveal.verify.cases import Case
    from foveal.verify.comparison import compare, table

    findings = compare(config, [Case(name, medium(name).part()) for name in files])
    click.echo(escaped(table(findings)))
    if failed := dict.fromkeys(finding.stage for _, finding in findings if not finding.passed):
        raise click.ClickException(f"{model} differs from transformers in: {', '.join(failed)}.")
