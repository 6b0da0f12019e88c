"""A grammar in llguidance's form, and a trial of it in a process of its own.

Its compiler recurses along chains of references and can take minutes on some shapes. In the engine's
process, the first would end every request and the second could not be stopped. The trial runs this file,
which imports little of foveal so that it starts quickly.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

import llguidance
from llguidance import LLMatcher

from foveal.options.grammar_spec import GrammarSpec
from foveal.structured_outputs.schema import prepare

TRIAL_SECONDS = 3  # of CPU time, which the machine's load does not change
_TRIED_ABOVE = 2048  # characters; the deepest nesting in so few still fits the trial's stack
_TRIAL_STACK_BYTES = 2**21  # a quarter of a thread's usual stack, so that what passes has room to spare
# With no bound on whitespace, a small model can pad its JSON until it runs out of tokens.
_JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": r",[ \n]{0,20}",
    "key_separator": ": ?",
}
_COMPACT_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_JSON_RULE = re.compile(r'(\w+: %json )(\{"x-foveal-strict": (true|false), .*)')


def json_rule(name: str, schema: Mapping[str, Any], *, strict: bool) -> str:
    """A line of a Lark grammar. It is marked, so that its schema is prepared as one that stands alone is."""
    return f"{name}: %json " + json.dumps(
        {"x-foveal-strict": strict, "x-guidance": _COMPACT_LAYOUT, **schema}
    )


def converted(source: GrammarSpec) -> tuple[str, list[str]]:
    """With notices. Raises ValueError if it cannot be used, and OSError if its trial cannot be run."""
    if len(source.text) > _TRIED_ABOVE:
        _try_in_a_process(source)
    return _convert(source)


def _convert(source: GrammarSpec) -> tuple[str, list[str]]:
    kind, text, strict, compact = source
    notices: list[str] = []
    if kind == "json":
        schema, layout = _prepared(text, strict, notices), _COMPACT_LAYOUT if compact else _JSON_LAYOUT
        return LLMatcher.grammar_from_json_schema(schema, defaults=layout), notices
    if kind == "choice":  # as one terminal, since a rule's alternatives cost the square of their number
        choices = " | ".join(map(json.dumps, json.loads(text)))
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}"), notices
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if kind == "grammar" and (rule := _JSON_RULE.fullmatch(line)):
            try:
                lines[index] = rule[1] + _prepared(rule[2], rule[3] == "true", notices)
            except ValueError as error:  # in the form of llguidance's own complaints
                raise ValueError(f"at {index + 1}(1): {error}") from None
    return llguidance.grammar_from(kind, "\n".join(lines)), notices


def _prepared(text: str, strict: bool, notices: list[str]) -> str:
    if isinstance(schema := json.loads(text), dict):
        notices += prepare(schema, strict=strict)
    return json.dumps(schema)


def _try_in_a_process(source: GrammarSpec) -> None:
    trial = subprocess.run(
        [sys.executable, "-P", __file__, str(TRIAL_SECONDS)],
        input=json.dumps(source).encode(),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C lets requests finish, and so must not reach it
        check=False,
    )
    if trial.returncode == -signal.SIGXCPU:
        raise ValueError(f"it takes more than {TRIAL_SECONDS} s to compile; make it smaller")
    if -trial.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        raise ValueError("its rules or references are nested too deeply to compile")
    if trial.returncode:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(f"its process ended with status {trial.returncode}. {cause}")


def _compile(source: GrammarSpec) -> None:
    try:
        grammar, _ = _convert(source)
    except (ValueError, RecursionError):  # the parent will meet these too, and report them
        return
    LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def _trial(seconds: str) -> None:
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, int(seconds))):
        resource.setrlimit(limit, (most, resource.getrlimit(limit)[1]))
    threading.stack_size(_TRIAL_STACK_BYTES)
    threading.Thread(target=_compile, args=[GrammarSpec(*json.load(sys.stdin))]).start()


if __name__ == "__main__":
    _trial(*sys.argv[1:])
