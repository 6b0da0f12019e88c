"""Turns a growing run of bytes into text. Streamed and whole replies both come from here."""

import codecs
from collections.abc import Sequence


class TextStream:
    """`text` only grows. It lacks at most an unfinished character and a possible start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.text = ""
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, data: bytes, *, may_stop: bool = True) -> str | None:
        """Returns the stop string that these bytes complete, if any. Nothing may be pushed after that."""
        seen = len(self._held)
        held = self._held + self._decoder.decode(data)
        found = [(held.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops if may_stop]
        # The one that ends first, so that the result does not depend on how the text fell into tokens.
        if matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
            end, start, stop = min(matches)
            self.text += held[: end if self._include_stop else start]
            self._held = ""
            self._decoder.reset()
            return stop
        safe = next((i for i in range(len(held)) if self._could_start_a_stop(held[i:])), len(held))
        self.text += held[:safe]
        self._held = held[safe:]
        return None

    def finish(self) -> None:
        self.text += self._held + self._decoder.decode(b"", final=True)
        self._held = ""

    def _could_start_a_stop(self, tail: str) -> bool:
        return any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops)
