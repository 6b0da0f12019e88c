"""The port, its certificate, and the descriptors that its connections may take."""

import os
import resource
import socket
import ssl
from contextlib import suppress
from typing import Any, NoReturn

from foveal.errors import ConfigError

BACKLOG = 2048
_DESCRIPTORS = resource.RLIMIT_NOFILE
_SPARE_CONNECTIONS = 4096  # beside those of admitted requests: idle ones, uploads and probes


def resolved(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise ConfigError(f"--host {host!r} is not a known name or address.") from None
    return family, address


def listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port is reported at once."""
    family, address = resolved(host, port)
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise ConfigError(f"Cannot listen on {host}, port {port}: {cause}.") from None
    # Connections inherit this. Without it, each small chunk would wait for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def connection_limit(max_requests: int) -> int:
    """Raises the limit on descriptors as far as is needed and allowed. A quarter is left for media."""
    wanted = (max_requests + _SPARE_CONNECTIONS) * 4 // 3
    soft, hard = (wanted if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(_DESCRIPTORS))
    if soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
            resource.setrlimit(_DESCRIPTORS, (min(wanted, hard), resource.getrlimit(_DESCRIPTORS)[1]))
            soft = min(wanted, hard)
    return min(soft, wanted) * 3 // 4


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(listener: socket.socket, *, secure: bool = False) -> str:
    return f"{'https' if secure else 'http'}://{address_of(listener)}"


def tls_context(certfile: str | None, keyfile: str | None) -> ssl.SSLContext | None:
    """None for plain HTTP. OpenSSL alone would ask on the terminal for a key's password."""

    def refuse_password() -> NoReturn:
        raise ConfigError("The key for --ssl-certfile has a password. Take it off with `openssl pkey`.")

    if certfile is None and keyfile is not None:
        raise ConfigError("--ssl-keyfile needs --ssl-certfile.")
    if certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certfile, keyfile, refuse_password)
    except OSError as error:
        cause = (
            "they must be a certificate and its own key, as PEM"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise ConfigError(
            f"--ssl-certfile {certfile} and --ssl-keyfile {keyfile or '(none)'} cannot be used: {cause}."
        ) from None
    return context
