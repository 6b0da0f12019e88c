"""`--lora-modules`, in the forms that vLLM takes."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from foveal.notices import notice_once

FLAG = "--lora-modules"
_Command = TypeVar("_Command", bound=Callable[..., Any])


def option(name: str, text: str) -> Callable[[_Command], _Command]:
    """The command gets a path for each adapter's name."""
    return click.option(
        FLAG, name, multiple=True, metavar="NAME=PATH ...", callback=_paths_by_name, help=text
    )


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
        try:
            fields = json.loads(module)
        except ValueError as error:
            raise click.BadParameter(f"not valid JSON: {error}") from None
    if fields.pop("base_model_name", None) is not None:
        notice_once("base_model_name has no effect: an adapter applies to the model that is served.")
    if fields.keys() != {"name", "path"} or not all(isinstance(v, str) and v for v in fields.values()):
        raise click.BadParameter(f'{module!r} is neither NAME=PATH nor {{"name": ..., "path": ...}}.')
    return fields["name"], fields["path"]
