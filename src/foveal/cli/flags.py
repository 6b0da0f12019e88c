"""Flags that are made from declared options, and those that several commands share."""

import json
import os
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import click

from foveal.cli.vllm_flags import respelt
from foveal.errors import ConfigError, RequestError
from foveal.options.base import Option, forms
from foveal.options.engine import WITHOUT_EFFECT, EngineConfig
from foveal.options.sampling import SamplingParams
from foveal.utils.notices import notice_once

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
DEFAULT_EMBEDDER = "google/siglip2-base-patch16-224"
PARTLY_DONE = 3  # an exit status apart from 1, after which a script may well run the command again
_Command = TypeVar("_Command", bound=Callable[..., Any])


def parsed_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"not valid JSON: {error}") from None


def _schema(_context: click.Context, _flag: click.Parameter, given: str | None) -> Any:
    if given is None:
        return None
    is_file = os.path.isfile(given)  # noqa: PTH113 - Path fails on long text
    try:
        schema = json.loads(Path(given).read_bytes() if is_file else given)
    except ValueError as error:
        raise click.BadParameter(f"{'not' if is_file else 'no file, and not'} valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise click.BadParameter("a schema is a JSON object.")
    return schema


def _amount(text: str | int) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", str(text))):
        return int(click.INT(text))
    unit: int = (1000 if found[2].islower() else 1024) ** ("kmg".index(found[2].lower()) + 1)
    return int(Fraction(found[1]) * unit)


_COUNT = click.IntRange(min=1)
_SHORT = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"]}
_TYPES = {"integer": (_amount, "INTEGER"), "number": (float, "FLOAT"), "object": (parsed_json, "JSON")}


class EngineCommand(click.Command):
    """For `engine_flags`. It takes vLLM's spellings, and a value that suits no model is a usage error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, respelt(args, self.params))

    def invoke(self, ctx: click.Context) -> Any:
        given = ctx.params
        try:
            EngineConfig.from_options(given["model"], {name: given[name] for name in EngineConfig._options})
        except ConfigError as error:
            raise click.UsageError(str(error)) from None
        if given.get("url") is not None:
            _leave_to_server(ctx)
        return super().invoke(ctx)


def _leave_to_server(ctx: click.Context) -> None:
    """A request can carry only the options for its media, and name one of the server's models."""
    for name in sorted(EngineConfig._options.keys() - {"model", "mm_processor_kwargs", "media_io_kwargs"}):
        if ctx.params[name] is not None:
            raise click.UsageError(f"--{_dashed(name)} cannot go with --url; give it to `foveal serve`.")
    if ctx.get_parameter_source("model") is click.core.ParameterSource.DEFAULT:
        ctx.params["model"] = None


def flag(option: Option, default: object = None, shown: object = None) -> Callable[[_Command], _Command]:
    """Without a `default` of the command's own, the command gets None where the flag is not given."""

    def checked(_: click.Context, __: click.Parameter, value: object) -> object:
        try:
            return None if value in (None, ()) else option.checked(value)
        except RequestError as error:
            raise click.UsageError(str(error)) from None

    name, (form, *_) = _dashed(option.name), forms(option.schema, option.schema)
    each = form.get("items", form)
    kind, metavar = _TYPES.get(each["type"], (None, "|".join(map(str, each.get("enum", ()))) or None))
    shown = next((each for each in (shown, default, option.default) if each is not None), None)
    return click.option(
        f"--{name}/--no-{name}" if form["type"] == "boolean" else f"--{name}",
        *_SHORT.get(option.name, ()),
        type=kind,
        metavar=f"{metavar or 'TEXT'} ..." if "items" in form else metavar,
        multiple="items" in form,
        default=default,
        callback=checked,
        help=option.help if shown is None else f"{option.help}  [default: {shown}]",
        show_default=False,
    )


def flags(*each: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    """Several decorators as one."""
    return lambda command: reduce(lambda inner, add: add(inner), reversed(each), command)


def _without_effect(name: str) -> Callable[[_Command], _Command]:
    """vLLM's other flags reach the engine too, which answers each by name."""
    is_switch = name.startswith(("enable_", "disable_", "skip_"))
    return click.option(f"--{_dashed(name)}", is_flag=is_switch, default=None, hidden=True, metavar="JSON")


def _dashed(name: str) -> str:
    return name.replace("_", "-")


def _paths_by_name(_: click.Context, __: click.Parameter, modules: Sequence[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for name, path in map(_name_and_path, modules):
        if name in paths:
            raise click.BadParameter(f"the name {name!r} is used twice.")
        paths[name] = path
    return paths


def _name_and_path(module: str) -> tuple[str, str]:
    fields = dict(zip(("name", "path"), module.split("=", 1), strict=False))
    if module.lstrip().startswith("{"):
        fields = parsed_json(module)
    if fields.pop("base_model_name", None) is not None:
        notice_once("base_model_name has no effect: an adapter applies to the model that is served.")
    if fields.keys() != {"name", "path"} or not all(isinstance(v, str) and v for v in fields.values()):
        raise click.BadParameter(f'{module!r} is neither NAME=PATH nor {{"name": ..., "path": ...}}.')
    return fields["name"], fields["path"]


engine_flags = flags(
    *map(_without_effect, WITHOUT_EFFECT),
    *(flag(option) for name, option in EngineConfig._options.items() if name != "model"),
)
answer_flags = flags(
    click.option("-m", "--model", default=DEFAULT_MODEL, show_default=True, help="Load this model."),
    flag(SamplingParams._options["max_tokens"], shown="512, or a page for a document model"),
    flag(SamplingParams._options["temperature"], shown=0.0),
    click.option(
        "--sampling-params", type=parsed_json, metavar="JSON", help='Set other options, as in {"top_k": 20}.'
    ),
    click.option("--system", help="Begin with this system message."),
)
schema_flag = click.option(
    "--json-schema", callback=_schema, help="Hold answers to this schema, or to this file's."
)
server_flags = flags(
    click.option("--url", help="Ask the server at this address, and load no model."),
    click.option("--api-key", envvar="FOVEAL_API_KEY", help="Send this key, or FOVEAL_API_KEY, to --url."),
)
page_flags = flags(
    click.option("--pages", help="Read only these pages of each PDF and TIFF, as in 1-3,7."),
    click.option(
        "--password", envvar="FOVEAL_PDF_PASSWORD", help="Open PDFs with this, or with FOVEAL_PDF_PASSWORD."
    ),
)
replica_flags = flags(
    click.option("--data-parallel-size", "-dp", default=1, type=_COUNT, help="Run this many replicas."),
    click.option("--ray-address", help="Run the replicas on this Ray cluster, and not on a local one."),
)
_LORA_HELP = "Load LoRA adapters. A request chooses one by sending NAME as its model."
lora_flag = click.option(
    "--lora-modules", multiple=True, metavar="NAME=PATH ...", callback=_paths_by_name, help=_LORA_HELP
)
