"""`foveal bench`"""

import re
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import click

from foveal.cli.flags import EngineCommand, engine_flags


@click.command(cls=EngineCommand, context_settings={"show_default": True})
@click.argument("model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option(
    "--only",
    default="",
    help="Run some of photo, followup, screen, video, page, prefill, decode1, decode16, decode64, "
    "prose1 and prose16. With page comes page_model, in which the model reads every word.",
)
@click.option("--repeats", default=3, type=click.IntRange(min=1), help="Each figure is the median of these.")
@click.option(
    "--transformers", is_flag=True, help="Also time transformers: in float32, or bfloat16 on a GPU."
)
@click.option("--peer", multiple=True, metavar="[NAME=]URL", help="Also time an OpenAI-compatible server.")
@click.option("--photo", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Crop this file.")
@click.option("--photo-size", default="1600x1200", metavar="WxH", help="Give each photo this size.")
@click.option(
    "--pdf", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Convert its page 1."
)
@engine_flags
def bench(
    model: str,
    only: str,
    repeats: int,
    transformers: bool,
    peer: tuple[str, ...],
    photo: Path | None,
    photo_size: str,
    pdf: Path | None,
    **options: Any,
) -> None:
    """Times standard workloads, beside other engines and against the machine's measured peak.

    Each median has its range in square brackets. A ratio says how many times as fast foveal is.
    """
    from foveal.bench.inputs import Inputs
    from foveal.bench.runner import EngineProcess, run_workloads
    from foveal.bench.table import table
    from foveal.bench.workloads import WORKLOADS
    from foveal.ops.selection import resolved_device

    names = only.replace(",", " ").split()
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise click.UsageError(f"--only: {', '.join(unknown)} is not among {', '.join(WORKLOADS)}.")
    if not (size := re.fullmatch(r"([1-9]\d{1,4})x([1-9]\d{1,4})", photo_size)):
        raise click.UsageError(f"--photo-size must be like 1024x768, not {photo_size!r}.")

    drafted = [name for name in names if WORKLOADS[name].drafts]
    if drafted and drafted != names:
        raise click.UsageError(
            f"--only: {drafted[0]} runs with drafts and some others without, so run them apart."
        )
    if not drafted:
        options["speculative_config"] = options["speculative_config"] or {"num_speculative_tokens": 0}
    inputs_for = partial(Inputs, photo=photo, photo_size=(int(size[1]), int(size[2])), pdf=pdf)

    engines = [EngineProcess("foveal", "foveal", model, options)]
    if transformers:
        engines.append(EngineProcess("transformers", "transformers", model, options))
    for given in peer:
        name, _, url = given.partition("=") if re.match(r"[^/]*=", given) else (given, "", given)
        engines.append(EngineProcess(name, "peer", url, {}))
    if len({engine.name for engine in engines}) < len(engines):
        raise click.UsageError("--peer: each engine needs a name of its own.")
    native = resolved_device(options["device"] or "auto") == "cpu" and options["dtype"] != "float32"
    with ExitStack() as stack:
        for engine in engines:
            stack.enter_context(closing(engine))
        click.echo(table(run_workloads(engines, names, repeats, inputs_for, native)))
