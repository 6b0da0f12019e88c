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
        if count := self._in_progress()[0]:
            logger.info("Stopping after the requests in progress (%d). A second signal drops them.", count)
        else:
            logger.info("Stopping.")
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done():
            await asyncio.wait([draining], timeout=_POLL_SECONDS)
            if self._signals > 1:
                # Each request then ends as if its client had left. A cancelled one would log a traceback.
                for transport in self._in_progress()[1]:
                    transport.abort()
        draining.result()

    def _in_progress(self) -> tuple[int, list[asyncio.Transport]]:
        """Requests and connections. The one use of uvicorn's internals, as ASGI cannot drop a connection."""
        state = self.server_state
        return len(state.tasks), [connection.transport for connection in state.connections]
