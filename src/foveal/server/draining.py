"""How a server takes connections, and how it stops."""

import asyncio
import os
import signal
import socket
import threading
import time
from concurrent.futures import Future
from functools import partial
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from foveal.server.connections import PATIENCE_SECONDS, Connection, Connections
from foveal.server.listening import BACKLOG, connection_limit, tls_context
from foveal.server.settings import ServerSettings
from foveal.utils.notices import logger

_POLL_SECONDS, _SWEEP_SECONDS = 0.05, 0.5
_ACCEPTS_AT_ONCE = 8  # each holds a descriptor for a few turns of the loop before it is counted
_CLEAN_UP_SECONDS = 10.0
_LAST_SECONDS = 1.0  # to tell those who waited that there will be no model


class DrainingServer(uvicorn.Server):
    """The first signal closes the port and lets requests finish. The second drops them, as the deadline does.

    One that `owns_process` ends it, if a stuck step or decoder keeps it alive after that.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, *, owns_process: bool = False) -> None:
        self.connections = Connections(app, connection_limit(settings.max_num_queued_reqs))
        self._timeout, self._owns_process, self._signals = settings.shutdown_timeout, owns_process, 0
        self._has_given_up = False
        self.loop = Future[asyncio.AbstractEventLoop]()  # once it takes connections
        tls = tls_context(settings.ssl_certfile, settings.ssl_keyfile)
        config = uvicorn.Config(
            self.connections,
            http=partial(Connection, self.connections, tls),  # type: ignore[arg-type]
            backlog=_ACCEPTS_AT_ONCE,
            loop="asyncio" if tls else "auto",  # uvloop would read a greeting before TLS could take it.
            timeout_keep_alive=int(PATIENCE_SECONDS),
            lifespan="off",
            ws="none",
            # Its lines at the level info only repeat ours.
            log_level="warning" if settings.uvicorn_log_level == "info" else settings.uvicorn_log_level,
            access_log=False,
            server_header=False,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals += 1
        self.should_exit = True
        if self._signals > 2:
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)

    def give_up(self) -> None:
        """Stops without a word, as the model did not load."""
        self._has_given_up, self._owns_process, self._timeout = True, False, _LAST_SECONDS
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)  # asyncio has one number for this and for the accepts at once
        self._sweep()
        self.loop.set_result(asyncio.get_running_loop())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._has_given_up:
            logger.debug("Closing the port.")
        elif count := self._in_progress():
            logger.info("Stopping after the requests in progress (%d). A second signal drops them.", count)
        else:
            logger.info("Stopping.")
        # uvicorn's own deadline cancels the requests, which logs a traceback for each.
        draining, began = asyncio.create_task(super().shutdown(sockets)), time.monotonic()
        while not (draining.done() or self._signals > 1):
            if time.monotonic() - began >= self._timeout:
                if count := self._in_progress():
                    logger.warning(
                        "Dropping the requests in progress (%d) after %g s (shutdown-timeout).",
                        count,
                        self._timeout,
                    )
                break
            self.connections.drop_spent()
            await asyncio.wait([draining], timeout=_POLL_SECONDS)
        if self._owns_process:
            last_resort = threading.Timer(_CLEAN_UP_SECONDS, _end_process)
            last_resort.daemon = True
            last_resort.start()
        while not draining.done():
            self.connections.drop_all()
            await asyncio.wait([draining], timeout=_POLL_SECONDS)
        draining.result()

    def _sweep(self) -> None:
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        self.connections.drop_late()

    def _in_progress(self) -> int:
        return sum(connection.requests for connection in self.connections.open)


def _end_process() -> None:
    logger.error("A step or a decoder has not ended after %g s more. Exiting without it.", _CLEAN_UP_SECONDS)
    os._exit(1)
