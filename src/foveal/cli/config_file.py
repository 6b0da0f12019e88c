"""`--config FILE.yaml`, whose keys are a command's flags. Those on the command line take precedence."""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click
import yaml


def _read(context: click.Context, own: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    try:
        loader = yaml.SafeLoader(path.read_bytes())
        if (tree := loader.get_single_node()) is None:  # it has only comments
            return
        values = loader.construct_document(tree)
    except yaml.YAMLError as error:  # whose own text quotes the line, which may hold a key
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}, column {mark.column + 1}" if mark else ", in UTF-8"
        raise click.BadParameter(f"{path} is not valid YAML{where}.") from None
    if not isinstance(values, dict):
        raise click.BadParameter(f"{path} must have a flag and its value on each line, as in `port: 8000`.")
    flags = (each for each in context.command.params if each is not own)
    by_key = {name.removeprefix("--"): each for each in flags for name in each.opts}
    defaults: dict[str, Any] = {}
    for key, node in tree.value:
        if (flag := by_key.get(name := str(key.value).removeprefix("--").replace("_", "-"))) is None:
            near = "".join(f" Did you mean {each}?" for each in get_close_matches(name, by_key, 1))
            raise click.BadParameter(f"line {key.start_mark.line + 1} of {path} names no flag.{near}")
        if flag.name in defaults:
            raise click.BadParameter(f"{path} sets {name} twice.")
        defaults[str(flag.name)] = _as_typed(flag, node, values.get(key.value))
    context.default_map = {name: value for name, value in defaults.items() if value is not None}


def _as_typed(flag: click.Parameter, node: yaml.Node, value: Any) -> str | list[str] | None:
    """A scalar keeps its spelling, as YAML would read the key 0123 as 83, and the name `no` as false."""

    def text(node: yaml.Node, value: Any) -> str:
        return node.value if isinstance(node, yaml.ScalarNode) else json.dumps(value, default=str)

    if flag.multiple:  # an empty key must be refused, and not taken for none
        pairs = zip(node.value, value, strict=True) if isinstance(value, list) else [(node, value)]
        return [text(*pair) if pair[1] is not None else "" for pair in pairs] or [""] * (
            flag.name == "api_keys"
        )
    return None if value is None else text(node, value)


config_flag = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    is_eager=True,
    expose_value=False,
    callback=_read,
    help="Take flags, and the model, from this YAML file.",
)
