"""`--lora-modules`, in the forms that vLLM takes."""

import json
from collections.abc import Sequence

import click

from foveal.notices import notice_once

FLAG = "--lora-modules"


class CommandWithModules(click.Command):
    """Lets several modules follow one flag, which click has no option for."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            follows_module = spread[-2:-1] == [FLAG] or "".join(spread[-1:]).startswith(f"{FLAG}=")
            is_module = not word.startswith("-") and ("=" in word or word.startswith("{"))
            spread += [FLAG, word] if follows_module and is_module else [word]
        return super().parse_args(ctx, spread)


def paths_by_name(_: click.Context, __: click.Parameter, modules: Sequence[str]) -> dict[str, str]:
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
