"""`--lora-modules`, in the forms that vLLM takes."""

from collections.abc import Sequence

import click

from foveal.cli.flags import parsed_json
from foveal.notices import notice_once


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


_HELP = "Load LoRA adapters. A request chooses one by sending NAME as its model."
lora_flag = click.option(
    "--lora-modules", multiple=True, metavar="NAME=PATH ...", callback=_paths_by_name, help=_HELP
)
