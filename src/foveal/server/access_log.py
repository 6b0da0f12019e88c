"""Gives each request an id, a line in the log and a count in the metrics."""

import json
import logging
import re
import time
import uuid
from collections.abc import Collection, Mapping
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal.server.log_record import IN_MESSAGE, Entry, current_entry
from foveal.utils.notices import access_logger

ROUTES = {"/", "/health", "/version", "/metrics", "/openapi.json", "/v1/models"}
"""Those for POST are added as they are declared. Any other path is the caller's text."""
_FOLDERS = ("/v1/models/", "/page/")
_METHODS = ("GET", "HEAD", "POST", "OPTIONS")
_CLIENT_LEFT = 499  # as in nginx
_ID = re.compile(rb"[\x21-\x7e]{1,128}")
_ADDRESS = re.compile(r"[0-9a-fA-F.:]{2,45}")
_NEEDS_NO_QUOTES = re.compile(r"[\w./:{}-]+", re.ASCII)


def route_of(path: str) -> str:
    folders = (f"{folder}{{name}}" for folder in _FOLDERS if path.startswith(folder))
    return path if path in ROUTES else next(folders, "other")


def counts_in(scope: Scope) -> bytes:
    """In Prometheus's text form."""
    return generate_latest(scope["state"]["statuses"])


class AccessLog:
    def __init__(self, app: ASGIApp, model_name: str, quiet_routes: Collection[str]) -> None:
        self._app, self._model_name, self._quiet_routes = app, model_name, quiet_routes
        self._registry = CollectorRegistry()
        labels = ["model_name", "method", "route", "status"]
        self._statuses = Counter("foveal:http_requests", "Requests.", labels, registry=self._registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent_id = dict(scope["headers"]).get(b"x-request-id", b"")
        request_id = sent_id if _ID.fullmatch(sent_id) else uuid.uuid4().hex.encode()
        began, entry, status, is_written = time.monotonic(), Entry(), _CLIENT_LEFT, False
        scope["state"]["statuses"] = self._registry

        def write() -> None:
            nonlocal is_written
            if not is_written:
                is_written = True
                self._write(scope, request_id.decode(), status, entry, time.monotonic() - began)

        async def noting_send(message: Message) -> None:
            nonlocal entry, status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, request_id) for name in (b"x-request-id", b"request-id")]  # and Anthropic's
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            elif not message.get("more_body"):  # first, so that whoever has a reply also finds its line
                entry = message.get(IN_MESSAGE, entry)
                write()
            await send(message)

        token = current_entry.set(entry)
        try:
            await self._app(scope, receive, noting_send)
        finally:
            current_entry.reset(token)
            entry.cause = entry.cause or "The connection closed before the reply had ended."
            write()

    def _write(self, scope: Scope, request_id: str, status: int, entry: Entry, seconds: float) -> None:
        route, tally = route_of(scope["path"]), entry.tally
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._statuses.labels(self._model_name, method, route, status).inc()
        if route in self._quiet_routes or not access_logger.isEnabledFor(logging.INFO):
            return
        client = (scope.get("client") or [""])[0]
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "id": request_id,
            "client": client if _ADDRESS.fullmatch(client) else None,  # a proxy may pass on any text
            "method": method,
            "route": route,
            "status": status,
            "cause": entry.cause,
            "field": entry.param,
        }
        if tally.prompt_tokens:
            fields |= {
                "prompt_tokens": tally.prompt_tokens,
                "cached": tally.cached_tokens / tally.prompt_tokens,
                "completion_tokens": tally.new_tokens,
                "queue_s": tally.queue_seconds,
                "first_token_s": tally.first_token_seconds,
            }
        access_logger.info("%s", _logfmt({**fields, "total_s": seconds}))


def _logfmt(fields: Mapping[str, object]) -> str:
    def spelt(value: object) -> str:
        text = f"{value:.3f}" if isinstance(value, float) else str(value)[:300]
        return text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text)

    return " ".join(f"{name}={spelt(value)}" for name, value in fields.items() if value is not None)
