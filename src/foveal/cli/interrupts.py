"""Makes Ctrl-C end a command with one line, wherever it lands."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import walk_stack
from types import FrameType
from typing import NoReturn

_RETRY_SECONDS = 0.01


@contextmanager
def ending_on_interrupt() -> Iterator[None]:
    """The notes on a KeyboardInterrupt that leaves the block become part of the line."""
    handler, report_unraisable = signal.getsignal(signal.SIGINT), sys.unraisablehook

    def retry_if_lost(unraisable: "sys.UnraisableHookArgs") -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):  # it landed in a finaliser
            _interrupt_again_soon()
        else:
            report_unraisable(unraisable)

    if handler is signal.default_int_handler:  # a shell has a background job ignore the signal
        signal.signal(signal.SIGINT, _interrupt)
    sys.unraisablehook = retry_if_lost
    try:
        yield
    except KeyboardInterrupt as interrupt:
        _end(*getattr(interrupt, "__notes__", ()))
    finally:
        signal.signal(signal.SIGINT, handler)
        sys.unraisablehook = report_unraisable
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)  # the libraries' teardown takes a while


def _interrupt(_: int, frame: FrameType | None) -> None:
    # An extension module that is starting up may swallow an exception, or abort. While there is no
    # other thread than a server's, nothing has been started that would have to be stopped.
    is_importing = any(each.f_globals.get("__package__") == "importlib" for each, _ in walk_stack(frame))
    if is_importing and sum(not each.name.startswith("foveal-http") for each in threading.enumerate()) == 1:
        _end()
    raise KeyboardInterrupt


def _interrupt_again_soon() -> None:
    threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()


def _end(*notes: str) -> NoReturn:
    """By the signal itself, which waits for no thread, and tells a shell to stop its loop or script too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(OSError):
        after_echo = "\n" if sys.stderr.isatty() else ""
        print(f"{after_echo}foveal: interrupted.", *notes, file=sys.stderr, flush=True)
    signal.raise_signal(signal.SIGINT)
    os._exit(128 + signal.SIGINT)  # the first process in a container cannot be ended that way
