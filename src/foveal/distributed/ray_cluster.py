"""Starts a local Ray, or joins a cluster.

Ray has no options that keep all its ports on loopback, so two functions here change its internals. The
extra pins the release that they are tested with.
"""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from urllib.parse import urlsplit

from foveal.errors import ConfigError

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Despite its name, this is the switch that keeps all of Ray's processes on loopback, on Linux too.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_CONNECT_SECONDS = 10.0


def resolved_address(given: str | None) -> str:
    return given or os.environ.get("RAY_ADDRESS") or "local"


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Without `address` or RAY_ADDRESS, a local Ray lasts as long as the block. Import `ray` inside it.

    A connection that this process already has is used, and left open.
    """
    if find_spec("ray") is None:
        raise ConfigError("This needs Ray, which is not installed: pip install 'foveal[ray]'")
    import ray

    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", current):
            raise ConfigError(f"Cannot join Ray at {address}: this process has joined the one at {current}.")
        yield
        return
    address = resolved_address(address)
    with ExitStack() as stack:
        stack.enter_context(_environment(_NO_REPORTS))
        if address == "local":
            _keep_to_this_machine(stack)
        else:
            _check_reachable(address)
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError) as error:
            action = "start a local Ray" if address == "local" else f"join Ray at {address}"
            raise ConfigError(f"Cannot {action}: {error}") from error
        yield


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Restores only these variables, as the program may set others meanwhile."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _keep_to_this_machine(stack: ExitStack) -> None:
    from ray._private import ray_constants, services

    stack.enter_context(_environment(_LOOPBACK_ONLY))
    for module, name, value in (
        (ray_constants, "ENABLE_RAY_CLUSTER", False),  # Ray read the variable when it was imported
        # With the dashboard and reports both off, Ray would still start the dashboard's process, whose
        # usage module asks the metadata addresses of three clouds where it is running.
        (services, "start_api_server", lambda *_, **__: ("", None)),
    ):
        stack.callback(setattr, module, name, getattr(module, name))  # fails if a release moves it
        setattr(module, name, value)


def bind_serve_to_this_node() -> None:
    """Serve is about to open a port that reads pickles, on every interface, and has no option for it.

    The node's address is the one that Ray's other ports use: loopback, for a local Ray.
    """
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    host = get_node_ip_address()  # type: ignore[no-untyped-call]

    def bind(server: object, _: str) -> object:
        own = f"[{host}]:0" if ":" in host else f"{host}:0"
        return add_port_to_grpc_server(server, own)  # type: ignore[no-untyped-call]

    assert hasattr(replica, "add_port_to_grpc_server"), "this release of Ray opens its port elsewhere"
    replica.add_port_to_grpc_server = bind


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it must be HOST:PORT, or auto")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot join Ray at {address}: {error}.") from None
