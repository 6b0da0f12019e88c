"""Drives the step loop on a thread of its own, for callers that must not block."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeAlias, TypeVar

from foveal.engine.core import Core
from foveal.engine.request import Request
from foveal.errors import EngineError, FovealError
from foveal.notices import logger
from foveal.outputs import RequestOutput
from foveal.prompt.planner import Prepared
from foveal.sampling_params import SamplingParams

Listener: TypeAlias = Callable[[RequestOutput | FovealError], None]
_Result = TypeVar("_Result")


class LoopThread:
    """Other threads reach the core only through the inbox, which is emptied between steps."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._requests: dict[str, tuple[Request, Listener]] = {}
        self._lock = threading.Lock()  # so that nothing is posted behind the stop
        self._stopped = False
        self._thread = threading.Thread(target=self._loop, name="foveal-engine", daemon=True)
        self._thread.start()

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
        self,
        request_id: str,
        prepared: Prepared,
        params: SamplingParams,
        arrival_time: float,
        listener: Listener,
    ) -> Future[None]:
        """`listener` is called on the loop's thread: after each new token, and once at the end."""

        def add() -> None:
            self._requests[request_id] = self._core.add(request_id, prepared, params, arrival_time), listener

        return self.call(add)

    def abort(self, request_id: str) -> Future[None]:
        return self.call(lambda: self._abort(request_id))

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
            try:
                self._step()
            except Exception as error:
                logger.exception("The engine's step failed.")
                self._fail_all(f"The engine's step failed: {error}")
        self._fail_all("This engine has been closed.")
        del self._core  # the last hold on the weights

    def _empty_inbox(self) -> bool:
        while not (self._core.is_busy and self._inbox.empty()):
            if (task := self._inbox.get()) is None:
                return False
            task()
            del task  # or it would keep its request's pixels while the engine idles
        return True

    def _step(self) -> None:
        for request in self._core.step():
            if request.finished or request.has_tokens:
                self._tell(request)

    def _tell(self, request: Request) -> None:
        _, listener = self._requests.pop(request.id) if request.finished else self._requests[request.id]
        listener(request.error or request.output())

    def _abort(self, request_id: str, error: EngineError | None = None) -> None:
        if request_id in self._requests:
            request, _ = self._requests[request_id]
            request.error = error
            self._core.abort(request)
            self._tell(request)

    def _fail_all(self, message: str) -> None:
        for request_id in list(self._requests):
            self._abort(request_id, EngineError(message))
