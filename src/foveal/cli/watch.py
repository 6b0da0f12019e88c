"""`foveal watch`"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from foveal.cli.allocator import tune_allocator
from foveal.cli.flags import EngineCommand, answer_flags, engine_flags, flag, flags, parsed_json
from foveal.live.options import WatchOptions
from foveal.utils.notices import escaped, notice_once

if TYPE_CHECKING:
    from foveal.core.outputs import WatchOutput

_OWN = ("every", "window", "fps", "live", "skip_unchanged", "change_threshold", "timeout")
_ALWAYS, _IF_ANY = (
    ("start", "end", "text", "frame_times", "num_encoded_units"),
    ("num_skipped", "num_unchanged", "gap", "is_cut"),
)
_SOURCE_VARIABLE = "FOVEAL_WATCH_SOURCE"
_URL_WITH_SECRET = re.compile(r"://[^/]*:.*@|://.*[?&/_;](pass(w(or)?d)?|pwd|token|key)=", re.IGNORECASE)


@click.command(cls=EngineCommand)
@click.argument("source", nargs=-1, metavar="[SOURCE]")
@click.argument("question")
@flags(*(flag(WatchOptions._options[name]) for name in _OWN))
@click.option("--json", "as_json", is_flag=True, help="Write each answer as a line of JSON.")
@click.option("--schema", type=parsed_json, metavar="JSON", help="Make each answer follow this JSON schema.")
@answer_flags
@engine_flags
def watch(source: tuple[str, ...], question: str, as_json: bool, schema: object, **options: Any) -> None:
    """Answers a question every few seconds about the last few.

    SOURCE is a file, - for standard input, an http or rtsp URL, or camera:0. Without it, the variable
    FOVEAL_WATCH_SOURCE is read, which keeps a camera's password from the machine's other users.
    """
    name = _one_source(source, question)
    from foveal.cli.local_model import llm_for_text
    from foveal.cli.speaker import pop_sampling

    own = {name: value for name in (*_OWN, "system") if (value := options.pop(name)) is not None}
    sampling = pop_sampling(options, schema, "--schema")
    tune_allocator(options.get("dtype"))
    llm, params = llm_for_text(sampling, options)
    with llm, closing(llm.watch(name, question, params, **own)) as outputs:
        for output in outputs:
            if output.is_cut:
                notice_once("Some answers are cut off, by --max-tokens or the context's end.")
            print(_as_json(output) if as_json else escaped("\n".join(_as_text(output))), flush=True)


def _one_source(sources: tuple[str, ...], question: str) -> str:
    """An error shows none of the words, as a URL may have a password."""
    source = sources[0] if sources else os.environ.get(_SOURCE_VARIABLE)
    if not source or len(sources) > 1 or re.match(r"(https?|rtsps?):/", question) or os.path.isfile(question):  # noqa: PTH113
        raise click.UsageError(
            f"Give one source, or set {_SOURCE_VARIABLE}, and then one question in quotes."
        )
    if sources and _URL_WITH_SECRET.search(source):
        notice_once(
            f"Other users can see this URL's password in the process list. Put it in {_SOURCE_VARIABLE}."
        )
    return source


def _as_json(output: "WatchOutput") -> str:
    fields = vars(output)
    return json.dumps(
        {name: fields[name] for name in (*_ALWAYS, *_IF_ANY) if name in _ALWAYS or fields[name]}
    )


def _as_text(output: "WatchOutput") -> Iterator[str]:
    remarks = {
        f"no frames for {output.gap:.1f} s": output.gap,
        f"windows skipped to keep up: {output.num_skipped}": output.num_skipped,
        f"windows without a change: {output.num_unchanged}": output.num_unchanged,
    }
    yield from (f"({remark})" for remark, amount in remarks.items() if amount)
    words = [*output.text.split(), *["(cut off)"] * output.is_cut]
    yield f"{_clock(output.start)}-{_clock(output.end)} {' '.join(words)}"


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"
