"""`foveal watch`"""

import json
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from foveal.cli.allocator import tune_allocator
from foveal.cli.flags import EngineCommand, answer_flags, engine_flags, flag, flags, parsed_json
from foveal.live.options import WatchOptions
from foveal.utils.notices import notice_once

if TYPE_CHECKING:
    from foveal.core.outputs import WatchOutput

_OWN = ("every", "window", "fps", "live", "skip_unchanged", "change_threshold", "timeout")
_ALWAYS, _IF_ANY = (
    ("start", "end", "text", "frame_times", "num_encoded_units"),
    ("num_skipped", "num_unchanged", "gap"),
)


@click.command(cls=EngineCommand, context_settings={"allow_extra_args": True})
@click.argument("source")
@click.argument("question")
@flags(*(flag(WatchOptions._options[name]) for name in _OWN))
@click.option("--json", "as_json", is_flag=True, help="Write each answer as a line of JSON.")
@click.option("--schema", type=parsed_json, metavar="JSON", help="Make each answer follow this JSON schema.")
@answer_flags
@engine_flags
def watch(source: str, question: str, as_json: bool, schema: object, **options: Any) -> None:
    """Answers a question every few seconds about the last few.

    SOURCE is a file, - for standard input, an http or rtsp URL, or camera:0.
    """
    if click.get_current_context().args or question.startswith(("http://", "https://", "rtsp")):
        # click's own error would show the words, and a URL may have a password.
        raise click.UsageError("Give one source, and then one question in quotes.")
    from foveal.cli.dialogue import for_stdout, llm_for_text

    own = {name: value for name in (*_OWN, "system") if (value := options.pop(name)) is not None}
    temperature, max_tokens, given = map(options.pop, ("temperature", "max_tokens", "sampling_params"))
    if schema is not None:
        if not isinstance(given := given or {}, dict) or "structured_outputs" in given:
            raise click.UsageError(
                "With --schema, --sampling-params must be a dict without structured_outputs."
            )
        given |= {"structured_outputs": {"json": schema}}
    tune_allocator(options.get("dtype"))
    llm, params = llm_for_text(temperature, max_tokens, given, options)
    with llm, closing(llm.watch(source, question, params, **own)) as outputs:
        for output in outputs:
            if output.request_output.outputs[0].finish_reason == "length":
                notice_once("Some answers are cut off, by --max-tokens or the context's end.")
            print(_as_json(output) if as_json else for_stdout("\n".join(_as_text(output))), flush=True)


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
    yield f"{_clock(output.start)}-{_clock(output.end)} {' '.join(output.text.split())}"


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"
