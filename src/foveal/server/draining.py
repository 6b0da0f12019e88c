"""How a server stops."""

import asyncio
import signal
import socket
from types import FrameType

import uvicorn

from foveal.notices import logger

_POLL_SECONDS = 0.05


class DrainingServer(uvicorn.Server):
    """The first signal closes the port and lets requests finish. The second drops them."""

    _signals = 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals += 1
        self.should_exit = True
        if self._signals > 2:  # a step or a decoder is stuck
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self.server_state.tasks):
            logger.info("Stopping after the requests in progress (%d). A second signal drops them.", count)
        else:
            logger.info("Stopping.")
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done():
            await asyncio.wait([draining], timeout=_POLL_SECONDS)
            if self._signals > 1:
                # Each request then ends as if its client had left. A cancelled one would log a traceback.
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        draining.result()
