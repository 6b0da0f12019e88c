"""Finds a checkpoint's family: among the folders here, or in a package's `foveal.families` entry points."""

import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from importlib.metadata import EntryPoint, entry_points
from itertools import chain
from typing import TypeVar

from foveal import models
from foveal.errors import CheckpointError, ConfigError
from foveal.loader.checkpoint import Checkpoint, reading
from foveal.models.family import Family
from foveal.options import checks
from foveal.parsers.thoughts import ThoughtSyntax
from foveal.parsers.tool_calls import ToolSyntax

_GROUP = "foveal.families"
_Syntax = TypeVar("_Syntax", ThoughtSyntax, type[ToolSyntax])


def _built_in() -> dict[str, Family]:
    """Each folder's FAMILIES maps architecture names to families."""
    folders = [module.name for module in pkgutil.iter_modules(models.__path__) if module.ispkg]
    modules = [importlib.import_module(f"{models.__name__}.{folder}") for folder in folders]
    return {name: _blaming(family) for module in modules for name, family in module.FAMILIES.items()}


def _blaming(family: Family) -> Family:
    """These families are tested, so the settings are the suspect. A plug-in's errors stay what they are."""
    blame = reading("config.json or the processor's settings file")
    return replace(family, processor=blame(family.processor), model=blame(family.model))


def _loaded(plug_in: EntryPoint) -> Family:
    family = plug_in.load()
    if not isinstance(family, Family):
        raise CheckpointError(f"The entry point {plug_in.value} is not a Family.")
    return family


def families() -> Iterator[Family]:
    """The plug-ins come last, so that a search which ends early imports none of them."""
    yield from _built_in().values()
    yield from map(_loaded, entry_points(group=_GROUP))


def thought_syntax(name: str | None, family: Family) -> ThoughtSyntax | None:
    """The one that `reasoning_parser` names, or else the family's own."""
    offered = (each.thoughts for each in chain([family], families()) if each.thoughts)
    return family.thoughts if name is None else _named("reasoning_parser", name, offered)


def tool_syntax(name: str | None, family: Family) -> type[ToolSyntax]:
    """The one that `tool_call_parser` names, or else the family's own."""
    offered = (each.tool_calls for each in chain([family], families()))
    return family.tool_calls if name is None else _named("tool_call_parser", name, offered)


def _named(option: str, name: str, syntaxes: Iterable[_Syntax]) -> _Syntax:
    known: set[str] = set()
    for syntax in syntaxes:
        if name in syntax.names:
            return syntax
        known.update(syntax.names)
    raise ConfigError(checks.wording(option, f"one of {', '.join(map(repr, sorted(known)))}", name))


def family_of(checkpoint: Checkpoint, aliases: Mapping[str, str] | None = None) -> Family:
    """`aliases` maps the architecture names of fine-tuned checkpoints to known ones."""
    with reading("config.json"):
        architectures = [str(name) for name in checkpoint.config.get("architectures") or []]
    built_in, plug_ins = _built_in(), entry_points(group=_GROUP)
    for name in ((aliases or {}).get(name, name) for name in architectures):
        if name in plug_ins.names:
            return _loaded(plug_ins[name])
        if name in built_in:
            return built_in[name]
        for suffix in ("ForConditionalGeneration", "ForCausalLM"):
            if name.endswith("Model") and (whole := built_in.get(name.removesuffix("Model") + suffix)):
                return replace(whole, bare=True)
    known = sorted({*built_in, *plug_ins.names})
    raise CheckpointError(
        f"{checkpoint.name} has the architecture {' or '.join(architectures) or '(none named)'}, "
        f"which is not supported. {_nearest(architectures, known)}Known: {', '.join(known)}."
    )


def _nearest(architectures: Sequence[str], known: Sequence[str]) -> str:
    """By the part of a name before its task, which all have in common."""
    by_stem = {name.partition("For")[0].lower(): name for name in known}
    stems = (name.partition("For")[0].lower() for name in architectures)
    near = [by_stem[match] for stem in stems for match in get_close_matches(stem, by_stem, n=2)]
    return f"The nearest by name: {' and '.join(near)}. " if near else ""
