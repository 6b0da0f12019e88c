"""The front's hold on one replica: whether it is ready, and calls that end when it is lost.

Serve alone would keep a call to a dead replica waiting until its replacement had started.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from prometheus_client import Metric
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from starlette.types import Scope, Send

from foveal.cluster.replica import Beat
from foveal.errors import EngineError
from foveal.utils.notices import logger

_SILENCE_SECONDS = 30.0  # such as when a machine is cut off
_RETRY_SECONDS = 2.0
_Result = TypeVar("_Result")


class ReplicaLost(EngineError):
    """It died, fell silent or cannot serve."""


class ReplicaLink:
    def __init__(self, index: int, handle: Any, on_loss: Callable[[int], None]) -> None:
        self.index = index
        self.health_error: str | None = "It is starting."
        self.adapters: Mapping[str, bytes] | None = None  # as they were when it first started
        self.has_reported = asyncio.Event()
        self._handle, self._on_loss = handle, on_loss
        self._lost: asyncio.Future[Any] = asyncio.Future()

    async def watch(self) -> None:
        """Until it is cancelled."""
        while True:
            try:
                async with aclosing(self._streamed("beats")) as beats, asyncio.timeout(None) as silence:
                    async for beat in beats:  # the first comes once the model has loaded
                        self._hear(beat)
                        silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_SECONDS)
            except ReplicaLost as error:
                self._note(str(error))
            except TimeoutError:
                self._note(f"It has been silent for {_SILENCE_SECONDS:g} s.")
            await asyncio.sleep(_RETRY_SECONDS)

    async def relay(self, scope: Scope, body: bytes, send: Send) -> None:
        async def pass_on() -> None:
            async with aclosing(self._streamed("answer", scope, body)) as batches:
                async for messages in batches:
                    for message in messages:
                        await send(message)

        await self._unless_lost(pass_on)

    async def metrics(self) -> list[Metric]:
        """Empty while it is not ready."""
        try:
            found: list[Metric] = await self._unless_lost(self._handle.metrics.remote)
        except (ReplicaLost, RayError, RayServeException):
            return []
        return found

    def _hear(self, beat: Beat) -> None:
        for line in beat.log:
            logger.warning("Replica %d: %s", self.index, line)
        if self.adapters is None and not beat.health_error:
            self.adapters = beat.adapters
        changed = "The files of --lora-modules have changed since the server started."
        self._note(beat.health_error or (None if beat.adapters == self.adapters else changed))

    def _note(self, health_error: str | None) -> None:
        if self.has_reported.is_set() and self.adapters is not None and health_error != self.health_error:
            logger.warning(
                "Replica %d %s",
                self.index,
                f"is out of service. {health_error}" if health_error else "is back.",
            )
        if health_error and not self.health_error:
            self._lost.set_result(None)
            self._lost = asyncio.Future()
            self._on_loss(self.index)
        self.health_error = health_error
        self.has_reported.set()

    async def _unless_lost(self, call: Callable[[], Awaitable[_Result]]) -> _Result:
        if not self.health_error:
            working = asyncio.ensure_future(call())
            try:
                await asyncio.wait([working, self._lost], return_when=asyncio.FIRST_COMPLETED)
                if working.done():
                    return working.result()
            finally:
                working.cancel()
        raise ReplicaLost(self.health_error)

    async def _streamed(self, method: str, *arguments: object) -> AsyncGenerator[Any, None]:
        results = self._handle.options(method_name=method, stream=True).remote(*arguments)
        try:
            async for result in results:
                yield result
        except RayActorError as error:
            raise ReplicaLost("Its process has ended.") from error
        except (RayError, RayServeException) as error:
            cause = getattr(error, "cause", None) or error  # without Ray's traceback around it
            raise ReplicaLost(f"It failed with {type(cause).__name__}: {cause}") from error
        except BaseException:
            results.cancel()
            raise
