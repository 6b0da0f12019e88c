"""The life of a server's process. It listens at once, on a thread, while the main one loads the model."""

import asyncio
import gc
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from starlette.types import ASGIApp

from foveal.server.draining import DrainingServer
from foveal.server.edge import edge, refusing
from foveal.server.listening import address_of, url_of
from foveal.server.settings import ServerSettings
from foveal.utils.notices import logger


def run(
    load: Callable[[asyncio.AbstractEventLoop], AbstractContextManager[ASGIApp]],
    settings: ServerSettings,
    listener: socket.socket,
    *,
    owns_process: bool,
) -> None:
    """Once it is ready, SIGTERM or Ctrl-C closes the port, and ends it when its requests have ended."""
    routes, name, began = Future[ASGIApp](), settings.model_names[0], time.monotonic()
    server = DrainingServer(edge(routes, settings), settings, owns_process=owns_process)
    url = url_of(listener, secure=bool(settings.ssl_certfile))
    logger.info("Loading %s. Until it is ready, /health at %s answers 503.", name, address_of(listener))
    with ThreadPoolExecutor(1, "foveal-http") as thread, ExitStack() as stack:
        serving = thread.submit(server.run, [listener])
        try:
            either: list[Future[Any]] = [serving, server.loop]
            if serving in wait(either, return_when=FIRST_COMPLETED).done:
                serving.result()  # which raises what kept it from starting
            gc.disable()  # Loading makes half a million objects that stay, and next to no garbage.
            app = stack.enter_context(load(server.loop.result()))
        except BaseException:
            routes.set_result(refusing(503, "The server did not start; its log has the cause."))
            server.give_up()
            raise
        finally:
            gc.freeze()  # or each full collection would walk all of PyTorch while every stream waits
            gc.enable()
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, server.handle_exit)
        routes.set_result(app)
        logger.info("Ready after %.1f s. Serving %s on %s", time.monotonic() - began, name, url)
        serving.result()
