"""The names that the manual shows. A program that uses them must keep working.

After the manual shows a new one: python tests/test_public_surface.py > tests/public_surface.txt
"""

import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

import foveal
from foveal.cli.commands import cli
from foveal.cli.flags import engine_flags
from foveal.engine.public_tokenizer import PublicTokenizer
from foveal.ops.backend import Backend
from foveal.options.engine import EngineConfig
from foveal.server.app import create_app
from foveal.server.routes import page
from foveal.server.settings import ServerSettings

ROOT = Path(__file__).parents[1]
FOR_CONTRIBUTORS = ("architecture.md", "contributing.md", "kernels.md", "scheduling.md")
PLUG_IN_PAGES = ("adding-a-model.md", "family-parts.md")


def manual(*names):
    """The text of these pages, or else of all that are for users."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    chosen = (page for page in pages if (page.name in names if names else page.name not in FOR_CONTRIBUTORS))
    return "\n".join(page.read_text() for page in chosen)


def code_words(text):
    """Those in its code blocks and between backticks. A flag counts as its option."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return {*re.findall(r"\w+", code), *map(bare, re.findall(r"[\w/-]+", code))}


def bare(word):
    """Without its place, its method, its default, or the dashes of a flag."""
    name = re.sub(r"^\w+:|=.*|/\{\w+\}$", "", word).lstrip("*-")
    return name.removeprefix("no-").replace("-", "_")


def arguments(function):
    """Each with its place, if it can be given by place, and its default."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    parameters = [each for each in parameters if not each.name.startswith("_")]
    for place, each in enumerate(parameters):
        prefix = {each.KEYWORD_ONLY: "", each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}
        default = "" if each.default is each.empty else f"={each.default!r}".replace(" ", "")
        yield prefix.get(each.kind, f"{place}:") + each.name + default


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("foveal")]
    names = sorted({member for base in own for member in vars(base) if not member.startswith("_")})
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    is_made_by_users = name.endswith(("LLM", "Params", "Config", "LoRARequest", "Head"))
    yield name, sorted({*names} - fields if is_made_by_users else {*names, *fields})
    if issubclass(kind, Exception):
        yield f"{name} is a", [base.__name__ for base in kind.__mro__[1:-3]]
    if is_made_by_users and (inspect.isfunction(kind.__init__) or issubclass(kind, tuple)):
        yield f"{name}()", arguments(kind)
    for member in names:
        if inspect.isfunction(method := getattr(kind, member)) or inspect.ismethod(method):
            yield f"{name}.{member}()", arguments(method)


def python_surface():
    yield "foveal", foveal.__all__
    yield "options", arguments(EngineConfig)
    yield from members("tokenizer", PublicTokenizer)
    for name in foveal.__all__:
        value = getattr(foveal, name)
        yield from members(name, value) if inspect.isclass(value) else [(f"{name}()", arguments(value))]


def plug_in_surface():
    """The pieces that the tables for plug-ins list, with the arguments and members that those pages name."""
    text = manual(*PLUG_IN_PAGES)
    shown = code_words(text)
    for names, module in re.findall(r"^\| (`.*`) \| `(foveal[\w.]+)` \|", text, re.MULTILINE):
        yield module, re.findall(r"\w+", names)
        for name in re.findall(r"\w+", names):
            piece = getattr(importlib.import_module(module), name)
            words = [word.partition("=")[0] for word in arguments(piece)]
            if inspect.isclass(piece):
                words += sorted({*vars(piece), *inspect.get_annotations(piece)} - {*map(bare, words)})
            yield f"{module}.{name}", [word for word in words if bare(word) in shown and word[0] != "_"]
    for op in (Backend.linear, Backend.norm, Backend.paged_attention):
        yield f"ops.{op.__name__}()", arguments(op)


def flags(command):
    return [spelling for each in command.params for spelling in (*each.opts, *each.secondary_opts)]


def command_surface():
    shared = flags(click.command()(engine_flags(lambda: None)))
    yield "commands", [*(name for name, each in cli.commands.items() if not each.hidden), *flags(cli)]
    yield "ENGINE-FLAGS", sorted(shared)
    for name, command in cli.commands.items():
        own = [flag for flag in flags(command) if flag not in shared]
        yield f"foveal {name}", own + ["ENGINE-FLAGS"] * (set(shared) <= set(flags(command)))


def http_surface():
    document = create_app(SimpleNamespace(settings=ServerSettings(("model",)))).openapi()
    # Those under /render serve only the page, and may change.
    files = [route for route in page.router.routes if "GET" in getattr(route, "methods", ())]
    yield "routes", [f"{method}:{route.path}" for route in files for method in sorted(route.methods)]
    for path, operations in document["paths"].items():
        yield "routes", [f"{method.upper()}:{path}" for method in operations]
        if "post" in operations:
            schema = operations["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
            yield f"POST {path}", document["components"]["schemas"][schema.rpartition("/")[2]]["properties"]


def surface():
    shown, words = code_words(manual()) | {"ENGINE_FLAGS"}, {}
    for owner, own in (*python_surface(), *command_surface(), *http_surface()):
        method = re.fullmatch(r"\w+\.(\w+)\(\)", owner)
        if not method or method[1] in shown:
            words.setdefault(owner, []).extend(word for word in own if bare(word) in shown)
    for owner, own in plug_in_surface():
        words.setdefault(owner, []).extend(own)
    return words


@pytest.fixture(scope="module")
def present():
    return {(owner, word) for owner, words in surface().items() for word in words}


@pytest.fixture(scope="module")
def pinned():
    pairs, owner = set(), None
    for line in Path(__file__).with_name("public_surface.txt").read_text().splitlines():
        if line.startswith(" "):
            pairs |= {(owner, word) for word in line.split()}
        else:
            owner = line
    return pairs


def test_nothing_has_been_taken_from_the_code_or_the_manual(present, pinned):
    assert sorted(pinned - present) == []


def test_all_that_the_manual_shows_is_pinned(present, pinned):
    assert sorted(present - pinned) == []


if __name__ == "__main__":
    for owner, words in surface().items():
        if words:
            lines = textwrap.wrap(" ".join(words), 106, break_long_words=False, break_on_hyphens=False)
            print(owner, *lines, sep="\n    ")
