"""What programs and scripts may rely on. It may grow, but nothing may be taken from it.

After adding to it: python tests/test_public_surface.py > tests/public_surface.txt
"""

import dataclasses
import inspect
import pkgutil
import textwrap
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

import foveal
from foveal.cli.commands import cli
from foveal.cli.flags import engine_flags
from foveal.engine.public_tokenizer import PublicTokenizer
from foveal.options.engine import EngineConfig
from foveal.server.app import create_app
from foveal.server.routes import page
from foveal.server.settings import ServerSettings

FOR_PLUG_INS = [
    *(f"foveal.models.family.{name}" for name in ("Family", "Model")),
    *(f"foveal.prompt.processor.{name}" for name in ("Processor", "MediaPlan", "Slot")),
    *(f"foveal.layers.decoder.{name}" for name in ("Decoder", "DecoderConfig")),
    *(f"foveal.layers.{name}" for name in ("vision.VisionBlock", "siglip.Siglip", "mlp.Mlp")),
    "foveal.layers.weights.Weights",
    *(f"foveal.layers.layer.{name}" for name in ("Layer", "FullAttentionSpec", "Attention", "GatedMlp")),
    *(f"foveal.ops.backend.{name}" for name in ("Heads", "RotaryTable", "AttentionKind")),
    *(f"foveal.ops.backend.Backend.{name}" for name in ("linear", "norm", "paged_attention")),
]
# The server and batch jobs reach the engine through these. They are not offered to users, and may change.
FOR_THE_SERVER = [
    ("AsyncLLM", name) for name in ("for_server", "health_error", "load_lora", "plan", "submit")
]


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
    names = [member for member in names if (name, member) not in FOR_THE_SERVER]
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    yield name, [member for member in names if member not in fields]
    if issubclass(kind, Exception):
        yield f"{name} is a", [base.__name__ for base in kind.__mro__[1:-3]]
    if inspect.isfunction(kind.__init__) or issubclass(kind, tuple):
        yield f"{name}()", arguments(kind)
    for member in names:
        if inspect.isfunction(method := getattr(kind, member)) or inspect.ismethod(method):
            yield f"{name}.{member}()", arguments(method)


def python_surface():
    yield "foveal", foveal.__all__
    yield "options", arguments(EngineConfig)
    yield from (each for each in members("tokenizer", PublicTokenizer) if each[0] != "tokenizer()")
    for name in foveal.__all__:
        value = getattr(foveal, name)
        yield from members(name, value) if inspect.isclass(value) else [(f"{name}()", arguments(value))]
    for name in FOR_PLUG_INS:
        yield f"{name}()", (word.partition("=")[0] for word in arguments(pkgutil.resolve_name(name)))


def flags(command):
    return [spelling for each in command.params for spelling in (*each.opts, *each.secondary_opts)]


def command_surface():
    shared = flags(click.command()(engine_flags(lambda: None)))
    yield "commands", [*cli.commands, *flags(cli)]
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
    words = {}
    for owner, own in (*python_surface(), *command_surface(), *http_surface()):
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


def test_nothing_has_been_taken_away(present, pinned):
    assert sorted(pinned - present) == []


def test_all_that_is_public_is_pinned(present, pinned):
    assert sorted(present - pinned) == []


if __name__ == "__main__":
    for owner, words in surface().items():
        if words:
            lines = textwrap.wrap(" ".join(words), 106, break_long_words=False, break_on_hyphens=False)
            print(owner, *lines, sep="\n    ")
