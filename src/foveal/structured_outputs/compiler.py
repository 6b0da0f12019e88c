"""A grammar in llguidance's form, and a trial of it in a process of its own.

Its compiler recurses along chains of references and can take minutes on some shapes. In the engine's
process, the first would end every request and the second could not be stopped. The trial runs this file,
which imports nothing of foveal so that it starts quickly.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from typing import Any

import llguidance
from llguidance import LLMatcher

TRIAL_SECONDS = 3  # of CPU time, which the machine's load does not change
_TRIED_ABOVE = 2048  # characters; the deepest nesting in so few still fits the trial's stack
_TRIAL_STACK_BYTES = 2**21  # a quarter of a thread's usual stack, so that what passes has room to spare
# With no bound on whitespace, a small model can pad its JSON until it runs out of tokens.
_JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": r",[ \n]{0,20}",
    "key_separator": ": ?",
}


def converted(kind: str, text: str) -> str:
    """Raises ValueError if the grammar cannot be used, and OSError if its trial cannot be run."""
    if len(text) > _TRIED_ABOVE:
        _try_in_a_process(kind, text)
    return _convert(kind, text)


def _convert(kind: Any, text: str) -> str:
    if kind == "json":
        return LLMatcher.grammar_from_json_schema(text, defaults=_JSON_LAYOUT)
    if kind == "choice":  # as one terminal, since a rule's alternatives cost the square of their number
        return LLMatcher.grammar_from_lark(
            "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(text)))
        )
    return llguidance.grammar_from(kind, text)


def _try_in_a_process(kind: str, text: str) -> None:
    trial = subprocess.run(
        [sys.executable, "-P", __file__, kind, str(TRIAL_SECONDS)],
        input=text.encode(),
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


def _compile(kind: str, text: str) -> None:
    try:
        grammar = _convert(kind, text)
    except (ValueError, RecursionError):  # the parent will meet these too, and report them
        return
    LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def _trial(kind: str, seconds: str) -> None:
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, int(seconds))):
        resource.setrlimit(limit, (most, resource.getrlimit(limit)[1]))
    threading.stack_size(_TRIAL_STACK_BYTES)
    threading.Thread(target=_compile, args=(kind, sys.stdin.buffer.read().decode())).start()


if __name__ == "__main__":
    _trial(*sys.argv[1:])
