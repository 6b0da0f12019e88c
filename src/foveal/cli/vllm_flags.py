"""Rewrites vLLM's forms of flags, which click has no options for, as click's own."""

import json
from collections import deque
from collections.abc import Sequence
from typing import Any

import click


def respelt(args: Sequence[str], params: Sequence[click.Parameter]) -> list[str]:
    """Takes `--max_model_len`, `--api-key a b` and `--limit-mm-per-prompt.image 2`."""
    options = [param for param in params if isinstance(param, click.Option)]
    with_value = {flag for option in options if not option.is_flag for flag in option.opts}
    json_flags = {flag for option in options if option.metavar == "JSON" for flag in option.opts} & with_value
    lists = {flag for option in options if option.multiple for flag in option.opts}
    arguments = [param for param in params if isinstance(param, click.Argument)]
    awaited = sum(each.nargs if each.nargs > 0 else len(args) for each in arguments)
    words, spelt, objects = deque(args), list[str](), dict[str, dict[str, Any]]()
    open_list = None
    while words and words[0] != "--":
        if (word := words.popleft()) == "-" or not word.startswith("-"):
            # A word that could be an argument is one.
            is_module = open_list == "--lora-modules" and ("=" in word or word.startswith("{"))
            if open_list and (is_module or awaited <= 0):
                spelt += [open_list, word]
            else:
                spelt.append(word)
                awaited, open_list = awaited - 1, None
            continue
        name, equals, value = word.partition("=")
        flag, dot, keys = name.partition(".")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        open_list = flag if flag in lists else None
        if dot and flag in json_flags and (equals or words):
            _put(objects.setdefault(flag, {}), keys.split("."), value if equals else words.popleft(), name)
        else:
            spelt.append(flag + dot + keys + equals + value)
            if name.replace("_", "-") in with_value and not equals and words:
                spelt.append(words.popleft())
    if twice := objects.keys() & {word.partition("=")[0] for word in spelt}:
        raise click.UsageError(f"{min(twice)} is given both whole and by key.")
    return [*(f"{flag}={json.dumps(value)}" for flag, value in objects.items()), *spelt, *words]


def _put(holder: dict[str, Any], keys: Sequence[str], text: str, name: str) -> None:
    for key in keys[:-1]:
        if not isinstance(holder := holder.setdefault(key, {}), dict):
            raise click.UsageError(f"{name}: {key} already has a value.")
    try:
        holder[keys[-1]] = json.loads(text)
    except ValueError:
        holder[keys[-1]] = text
