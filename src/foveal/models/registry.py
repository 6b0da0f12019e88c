"""Finds a checkpoint's family: among the folders here, or in a package's `foveal.families` entry points."""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import TypeVar, cast

from foveal import models
from foveal.errors import CheckpointError, ConfigError
from foveal.loader.checkpoint import Checkpoint, reading
from foveal.loader.gguf.layout import GgufLayout
from foveal.models.family import Family
from foveal.options import checks
from foveal.parsers.hermes import Hermes
from foveal.parsers.thoughts import THINK, ThoughtSyntax
from foveal.parsers.tool_calls import ToolSyntax
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.utils.notices import notice_once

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


def _families() -> dict[str, Family]:
    families = _built_in()
    for plug_in in entry_points(group=_GROUP):
        try:
            families[plug_in.name] = _loaded(plug_in)
        except Exception as error:  # another package's fault must not stop every model
            notice_once(f"The installed family {plug_in.name} is left out: {error}")
    return families


def gguf_layouts() -> dict[str, GgufLayout]:
    return {name: family.gguf for name, family in _families().items() if family.gguf}


def thought_syntax(
    name: str | None, family: Family, template: str, tokenizer: Tokenizer
) -> ThoughtSyntax | None:
    """The one that `reasoning_parser` names, or the family's own, or else one that the template writes."""
    if name is None:
        marks = map(tokenizer.id_of, (THINK.open, THINK.close))
        are_shown = all(mark is not None and not tokenizer.is_skipped(mark) for mark in marks)
        thinks = are_shown and THINK.open in template and THINK.turn in template
        return family.thoughts or (THINK if thinks else None)
    offered = [each.thoughts for each in (family, *_families().values()) if each.thoughts]
    return _named("reasoning_parser", name, offered)


def tool_syntax(name: str | None, family: Family, template: str) -> type[ToolSyntax]:
    """The one that `tool_call_parser` names, or the family's own, or else one that the template writes."""
    if name is None:
        others = [each.tool_calls for each in _built_in().values()] if family.tool_calls is Hermes else []
        return next((each for each in others if each.sign and each.sign in template), family.tool_calls)
    return _named("tool_call_parser", name, [each.tool_calls for each in (family, *_families().values())])


def _named(option: str, name: str, syntaxes: Sequence[_Syntax]) -> _Syntax:
    by_name = {each: syntax for syntax in reversed(syntaxes) for each in syntax.names}
    if name not in by_name:
        raise ConfigError(checks.wording(option, f"one of {', '.join(map(repr, sorted(by_name)))}", name))
    return by_name[name]


def family_of(
    checkpoint: Checkpoint, aliases: Mapping[str, str] | None = None, model_impl: str = "auto"
) -> Family:
    """`aliases` maps the architecture names of fine-tuned checkpoints to known ones."""
    with reading("config.json"):
        architectures = [str(name) for name in checkpoint.config.get("architectures") or []]
    built_in, plug_ins = _built_in(), entry_points(group=_GROUP)
    if not architectures:  # SigLIP 2's configs name only their type.
        own = f"{checkpoint.config.get('model_type')}model"
        architectures = [name for name in built_in if name.lower() == own]
    for name in ((aliases or {}).get(name, name) for name in architectures if model_impl != "transformers"):
        if name in plug_ins.names:
            return _loaded(plug_ins[name])
        if name in built_in:
            return built_in[name]
        for suffix in ("ForConditionalGeneration", "ForCausalLM"):
            if name.endswith("Model") and (whole := built_in.get(name.removesuffix("Model") + suffix)):
                return replace(whole, bare=True)
    subject = f"{checkpoint.name} has the architecture {' or '.join(architectures) or '(none named)'}"
    advice = ""
    if model_impl in ("auto", "transformers"):
        if missing := [name for name in ("transformers", "torchvision") if find_spec(name) is None]:
            advice = (
                f"Many more vision-language models run with {' and '.join(missing)}: "
                'pip install "foveal[transformers]". '
            )
        # By name, as the engine runs without transformers.
        elif family := importlib.import_module(f"{models.__name__}.generic.family").generic_family(
            checkpoint
        ):
            return cast(Family, family)
    if model_impl == "transformers":
        cause = (
            advice or "transformers has no vision-language model of its type, and remote code is never run."
        )
        raise CheckpointError(f"{subject}, which model_impl='transformers' cannot run. {cause}".strip())
    known = sorted({*built_in, *plug_ins.names})
    raise CheckpointError(
        f"{subject}, which is not supported. {advice}{_nearest(architectures, known)}"
        f"Known: {', '.join(known)}."
    )


def _nearest(architectures: Sequence[str], known: Sequence[str]) -> str:
    """By the part of a name before its task, which all have in common."""
    by_stem = {name.partition("For")[0].lower(): name for name in known}
    stems = (name.partition("For")[0].lower() for name in architectures)
    near = [by_stem[match] for stem in stems for match in get_close_matches(stem, by_stem, n=2)]
    return f"The nearest by name: {' and '.join(near)}. " if near else ""
