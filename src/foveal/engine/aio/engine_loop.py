"""Drives the step loop on a thread of its own, for callers that must not block."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from foveal.engine.aio.metrics import Metrics
from foveal.engine.aio.output_collector import OutputCollector, deliver
from foveal.engine.aio.watchdog import TICK_SECONDS, Watchdog
from foveal.engine.engine import CLOSED, Engine
from foveal.engine.request import Request
from foveal.errors import EngineError
from foveal.utils.notices import logger

_FAILURES_UNTIL_UNHEALTHY = 3
# An update takes time from the model. So a fast stream, or one of many, hears of a few tokens at once.
_SECONDS_PER_UPDATE, _LONGEST_PAUSE = 0.03, 0.08
_Result = TypeVar("_Result")


class EngineLoop:
    """Other threads reach the engine only through the inbox, which is emptied between steps."""

    def __init__(self, engine: Engine, metrics: Metrics, fail_callers: Callable[[str], None]) -> None:
        """`fail_callers` is told, from another thread, if a step does not return."""
        self._engine, self._metrics, self._fail_callers = engine, metrics, fail_callers
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._collectors: dict[Request, OutputCollector] = {}
        self._held_back: set[Request] = set()
        self._pause_ends = 0.0
        self._calls: set[Future[Any]] = set()  # that have yet to be answered
        self._watchdog = Watchdog(self._give_up)
        self._failures = 0  # steps in a row
        self._lock = threading.RLock()  # so that nothing is posted behind the stop
        self._stopped = False
        self._thread = threading.Thread(target=self._loop, name="foveal-engine", daemon=True)
        self._thread.start()

    def health_error(self) -> str | None:
        """Why the engine is not making progress, if it is not."""
        if self._stopped or not self._thread.is_alive():
            return "The engine has stopped."
        if error := self._engine.health_error() or self._watchdog.error:
            return error
        if self._failures >= _FAILURES_UNTIL_UNHEALTHY:
            return f"The engine's last {self._failures} steps failed."
        return None

    def check_not_stalled(self) -> None:
        if error := self._watchdog.error:
            raise EngineError(error)

    def call(self, function: Callable[[], _Result]) -> Future[_Result]:
        self._engine.fork_guard.check()
        future: Future[_Result] = Future()
        future.set_running_or_notify_cancel()  # a caller that stops waiting does not take it back

        def run() -> None:
            try:
                result = function()
            except Exception as error:
                _fail(future, error)
            else:
                with suppress(InvalidStateError):  # see `_fail`
                    future.set_result(result)

        with self._lock:
            if refusal := CLOSED if self._stopped else self._watchdog.error:
                future.set_exception(EngineError(refusal))
            else:
                self._calls.add(future)
                future.add_done_callback(self._calls.discard)
                self._inbox.put(run)
        return future

    def add(self, request: Request, collector: OutputCollector) -> None:
        """Whatever happens, `collector` gets the request's end, or its ticket an error."""

        def add() -> None:
            self._engine.add(request)
            self._collectors[request], request.added_at_step = collector, self._metrics.steps

        def report_failure(added: Future[None]) -> None:
            if error := added.exception():
                collector.ticket.fail(error if isinstance(error, EngineError) else EngineError(repr(error)))

        self.call(add).add_done_callback(report_failure)

    def abort_unwanted(self) -> None:
        """On the engine's thread, which does so before each step."""
        self._abort([request for request, to in self._collectors.items() if not to.ticket.is_wanted])

    def stop(self) -> None:
        """Waits for the step in progress, unless it stalls. Requests that have not finished get an error."""
        with self._lock:
            if not self._stopped:
                self._inbox.put(None)
            self._stopped = True
        if threading.current_thread() not in (self._thread, self._watchdog.thread):  # the collector may call
            while self._thread.is_alive() and not self._watchdog.error:
                self._thread.join(TICK_SECONDS)

    def _give_up(self, message: str) -> None:
        """On the watchdog's thread. Should the step return after all, the engine serves new requests."""
        logger.error(message)
        self._fail_callers(message)
        with self._lock:
            calls = list(self._calls)
        for future in calls:
            _fail(future, EngineError(message))

    def _loop(self) -> None:
        while self._empty_inbox():
            try:
                with self._watchdog.watching():
                    self._step()
                self._failures = 0
            except BaseException as error:  # were this thread to end, every request would wait for ever
                logger.exception("The engine's step failed.")
                self._failures += 1
                self._fail_all(f"The engine's step failed: {str(error) or type(error).__name__}")
        self._watchdog.stop()
        self._fail_all(CLOSED)
        self._engine.close()

    def _empty_inbox(self) -> bool:
        while True:
            if self._inbox.empty():
                self.abort_unwanted()
                if self._engine.is_busy:
                    return True
            if (task := self._inbox.get()) is None:
                return False
            task()
            del task  # or it would keep its request's pixels while the engine idles

    def _step(self) -> None:
        due = []
        self._metrics.steps += 1
        for request in self._engine.step(paced=True):
            self._metrics.note(request)
            if request.finished or (request.has_news and not request.has_reported):
                due.append(request)
            elif request.has_news and self._collectors[request].streams:
                self._held_back.add(request)
        if self._engine.encode_seconds:
            self._metrics.media_encode.observe(self._engine.encode_seconds)
        if self._held_back and (now := time.monotonic()) >= self._pause_ends:
            self._pause_ends = now + min(_SECONDS_PER_UPDATE * len(self._held_back), _LONGEST_PAUSE)
            due += self._held_back.difference(due)
        self._tell(due)

    def _tell(self, requests: Iterable[Request]) -> None:
        updates = []
        for request in requests:
            collector = self._collectors.pop(request) if request.finished else self._collectors[request]
            self._held_back.discard(request)
            if request.error:
                collector.ticket.fail(request.located(request.error))
            else:
                updates.append((collector, request.index, request.take()))
        deliver(updates)

    def _abort(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._engine.abort(request)
            self._metrics.note(request)
        self._tell(requests)

    def _fail_all(self, message: str) -> None:
        for request in self._collectors:
            request.error = EngineError(message)
        self._abort(list(self._collectors))


def _fail(future: Future[Any], error: Exception) -> None:
    with suppress(InvalidStateError):  # the engine's thread and the watchdog may both answer a call
        future.set_exception(error)
