"""Drives the step loop on a thread of its own, for callers that must not block."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from foveal.engine.core import Core
from foveal.engine.mailbox import Mailbox, deliver
from foveal.engine.metrics import Metrics
from foveal.engine.request import Request
from foveal.errors import EngineError, FovealError
from foveal.notices import logger
from foveal.prompt.planner import Prepared
from foveal.sampling_params import SamplingParams

STALL_SECONDS = 300.0  # a large model's step on a small CPU can take minutes
_FAILURES_UNTIL_UNHEALTHY = 3
# An update takes time from the model. So a fast stream, or one of many, hears of a few tokens at once.
_SECONDS_PER_UPDATE, _LONGEST_PAUSE = 0.03, 0.08
_Result = TypeVar("_Result")


class EngineLoop:
    """Other threads reach the core only through the inbox, which is emptied between steps."""

    def __init__(self, core: Core, statistics: Metrics) -> None:
        self._core = core
        self._statistics = statistics
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._mailboxes: dict[Request, Mailbox] = {}
        self._requests: dict[Mailbox, Request] = {}
        self._started: set[Request] = set()  # their first token has been delivered
        self._held_back: set[Request] = set()
        self._pause_ends = 0.0
        self._step_began: float | None = None
        self._failures = 0  # steps in a row
        self._lock = threading.RLock()  # so that nothing is posted behind the stop
        self._stopped = False
        self._thread = threading.Thread(target=self._loop, name="foveal-engine", daemon=True)
        self._thread.start()

    def health_error(self) -> str | None:
        """Why the engine is not making progress, if it is not."""
        with self._lock:  # the core goes after the stop
            if self._stopped or not self._thread.is_alive():
                return "The engine has stopped."
            if health_error := self._core.executor.health_error():
                return health_error
        if (began := self._step_began) is not None and time.monotonic() - began > STALL_SECONDS:
            return f"The engine has been in one step for more than {STALL_SECONDS:g} s."
        if self._failures >= _FAILURES_UNTIL_UNHEALTHY:
            return f"The engine's last {self._failures} steps failed."
        return None

    def call(self, function: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        future.set_running_or_notify_cancel()  # a caller that stops waiting does not take it back

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            if self._stopped:
                future.set_exception(EngineError("This engine has been closed."))
            else:
                self._inbox.put(run)
        return future

    def add(
        self, request_id: str, prepared: Prepared, params: SamplingParams, arrival: float, mailbox: Mailbox
    ) -> None:
        """Whatever happens, the last thing that `mailbox` gets is a finished output or an error."""

        def add() -> None:
            request = self._core.add(request_id, prepared, params, arrival)
            self._mailboxes[request], self._requests[mailbox] = mailbox, request

        def report_failure(added: Future[None]) -> None:
            if error := added.exception():
                deliver([(mailbox, error if isinstance(error, FovealError) else EngineError(repr(error)))])

        self.call(add).add_done_callback(report_failure)

    def abort(self, mailbox: Mailbox) -> Future[None]:
        return self.call(lambda: self._abort(mailbox))

    def stop(self) -> None:
        """Waits for the step in progress. Requests that have not finished get an error."""
        with self._lock:
            if not self._stopped:
                self._inbox.put(None)
            self._stopped = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _loop(self) -> None:
        while self._empty_inbox():
            self._step_began = time.monotonic()
            try:
                self._step()
                self._failures = 0
            except BaseException as error:  # were this thread to end, every request would wait for ever
                logger.exception("The engine's step failed.")
                self._failures += 1
                self._fail_all(f"The engine's step failed: {error}")
            self._step_began = None
        self._fail_all("This engine has been closed.")
        self._core.executor.close()
        del self._core  # the last hold on the weights

    def _empty_inbox(self) -> bool:
        while not (self._core.is_busy and self._inbox.empty()):
            if (task := self._inbox.get()) is None:
                return False
            task()
            del task  # or it would keep its request's pixels while the engine idles
        return True

    def _step(self) -> None:
        due = []
        for request in self._core.step(paced=True):
            self._statistics.note(request)
            if request.finished or (request.has_tokens and request not in self._started):
                due.append(request)
            elif request.has_tokens and self._mailboxes[request].streams:
                self._held_back.add(request)
        if self._core.encode_seconds:
            self._statistics.media_encode.observe(self._core.encode_seconds)
        if self._held_back and (now := time.monotonic()) >= self._pause_ends:
            self._pause_ends = now + min(_SECONDS_PER_UPDATE * len(self._held_back), _LONGEST_PAUSE)
            due += self._held_back.difference(due)
        self._tell(due)

    def _tell(self, requests: Iterable[Request]) -> None:
        updates = []
        for request in requests:
            updates.append((self._mailboxes[request], request.error or request.output()))
            self._held_back.discard(request)
            if request.finished:
                del self._requests[self._mailboxes.pop(request)]
                self._started.discard(request)
            else:
                self._started.add(request)
        deliver(updates)

    def _abort(self, mailbox: Mailbox, error: EngineError | None = None) -> None:
        if request := self._requests.get(mailbox):
            request.error = error
            self._core.abort(request)
            self._statistics.note(request)
            self._tell([request])

    def _fail_all(self, message: str) -> None:
        for mailbox in list(self._requests):
            self._abort(mailbox, EngineError(message))
