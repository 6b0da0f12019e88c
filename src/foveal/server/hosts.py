"""Keeps a server without a key to the programs on its own machine.

A web page can point its own name at 127.0.0.1 (DNS rebinding), and its browser then sends that name
as `Host`. An address cannot be rebound, and nor can a name that only this machine defines.
"""

import socket
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.server.protocol.wire import Refusal, error_response
from foveal.server.settings import ServerSettings

_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal")
_ADAPTER_PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
_FOREIGN_HOST = (
    "This server does not answer to the name in the header Host. Add that name to its --allowed-hosts."
)
_FOREIGN_CLIENT = "Only this machine may change the adapters, unless the server has an --api-key."


class HostGuard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._settings = app, settings
        self._patterns = [
            name.lower() for name in (*_LOCAL_NAMES, socket.gethostname(), *settings.allowed_hosts)
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fault = self._fault(scope)
        app = error_response(Refusal(403, fault), scope["path"]) if fault else self._app
        await app(scope, receive, send)

    def _fault(self, scope: Scope) -> str | None:
        is_keyless = not self._settings.api_keys
        # Whoever opens a server to a network knows it there by names that it cannot guess.
        is_private = is_keyless and _is_loopback(scope["server"][0])
        if (is_private or self._settings.allowed_hosts) and not all(
            map(self._is_known, Headers(scope=scope).getlist("host"))
        ):
            return _FOREIGN_HOST
        # Behind a proxy, the client is the one in X-Forwarded-For.
        if is_keyless and scope["path"] in _ADAPTER_PATHS and not _is_loopback(scope["client"][0]):
            return _FOREIGN_CLIENT
        return None

    def _is_known(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        name = name.lower().removesuffix(".")
        return _address(name) is not None or any(fnmatchcase(name, pattern) for pattern in self._patterns)


def _is_loopback(text: str) -> bool:
    address = _address(text)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
