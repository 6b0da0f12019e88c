"""One whole server without a port, which Ray Serve keeps alive in a process of its own."""

import asyncio
import gc
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch
from prometheus_client import Metric
from starlette.types import Message, Scope

from foveal.distributed.ray_cluster import bind_serve_to_this_node
from foveal.engine.aio.admission import cache_owner
from foveal.errors import EngineError, FovealError
from foveal.server.app import create_app
from foveal.server.log_record import IN_MESSAGE, Entry, current_entry
from foveal.server.service import Service
from foveal.server.settings import ServerSettings
from foveal.utils.notices import logger

_BEAT_SECONDS = 1.0
_UNSENT_LOG_LINES = 256


@dataclass(frozen=True)
class ReplicaSetup:
    model: str
    settings: ServerSettings
    options: Mapping[str, Any]
    threads: int
    front_has_keys: bool


class Beat(NamedTuple):
    health_error: str | None
    adapters: Mapping[str, bytes]  # the digest of each
    log: list[str]


class Replica:
    def __init__(self, setup: ReplicaSetup) -> None:
        bind_serve_to_this_node()
        self._setup = setup
        self._loaded: Service | None = None
        self._loading = asyncio.Lock()
        self._log = BufferingHandler(_UNSENT_LOG_LINES)  # for the front to show, as nobody watches here
        logger.addHandler(self._log)

    async def beats(self) -> AsyncIterator[Beat]:
        """Loads the model here, since Serve would bury a constructor's error in a report of its own."""
        try:
            async with self._loading:
                if self._loaded is None:
                    await asyncio.to_thread(self._load)
        except (FovealError, OSError) as error:
            yield Beat(str(error), {}, self._unsent_log())
            return
        service = self._service
        digests = {name: adapter.digest for name, adapter in service.adapters.by_name.items()}
        while True:
            yield Beat(service.llm.health_error(), digests, self._unsent_log())
            await asyncio.sleep(_BEAT_SECONDS)

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The ASGI messages of a reply, as many at once as are ready. Cancelling this ends the request."""
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": body})
        entry = Entry()

        async def serve() -> None:
            current_entry.set(entry)
            cache_owner.set(scope["owner"])
            await self._app(scope, incoming.get, outgoing.put)

        serving = asyncio.ensure_future(serve())
        serving.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            ready = []
            while message := await outgoing.get():
                ready.append(message if message.get("more_body") else {**message, IN_MESSAGE: entry})
                # A status travels with the first of its body, so that a death cannot come between them.
                if message["type"] == "http.response.body" and (
                    outgoing.empty() or not message.get("more_body")
                ):
                    yield ready
                    ready = []
            serving.result()
        finally:
            serving.cancel()

    async def metrics(self) -> list[Metric]:
        return list(self._service.llm.metrics.registry.collect())

    async def check_health(self) -> None:
        """Serve calls this, and replaces a replica that keeps raising."""
        if self._loaded and (health_error := self._loaded.llm.health_error()):
            raise EngineError(health_error)

    @property
    def _service(self) -> Service:
        if self._loaded is None:
            raise EngineError("This replica has not loaded the model.")
        return self._loaded

    def _unsent_log(self) -> list[str]:
        records, self._log.buffer = self._log.buffer, []
        return list(map(self._log.format, records))

    def _load(self) -> None:
        setup = self._setup
        torch.set_num_threads(setup.threads)
        service = Service(setup.model, setup.settings, **setup.options)
        self._app, self._loaded = create_app(service, front_has_keys=setup.front_has_keys), service
        gc.freeze()
