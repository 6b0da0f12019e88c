"""The one HTTP server before all replicas. It takes requests in under the usual limits, and relays them."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from foveal.cluster.affinity import Affinity
from foveal.cluster.replica_link import ReplicaLink, ReplicaLost
from foveal.cluster.traces import Traces, traces_of
from foveal.engine.aio.admission import Admission, Ticket, cache_owner
from foveal.errors import ConfigError
from foveal.media.limits import MediaLimits
from foveal.server.access_log import counts_in
from foveal.server.app import guarded_app
from foveal.server.exchange import Exchange
from foveal.server.protocol.json_body import json_object
from foveal.server.protocol.wire import Refusal, error_event, json_response
from foveal.server.routes.responses.reply import failed_event
from foveal.server.settings import ServerSettings

_ATTEMPTS = 2  # more would let a request that crashes a replica crash them all
_KEY_HEADERS = (b"authorization", b"x-api-key")
_SCOPE_KEYS = (
    "type",
    "asgi",
    "http_version",
    "method",
    "scheme",
    "path",
    "raw_path",
    "query_string",
    "server",
)


class Front:
    def __init__(self, settings: ServerSettings, handles: Sequence[Any]) -> None:
        self._settings = settings
        self._affinity = Affinity(len(handles))
        self._links = [ReplicaLink(i, handle, self._affinity.forget) for i, handle in enumerate(handles)]
        self._admission = Admission(settings.request_memory_bytes, MediaLimits())

    async def start(self) -> FastAPI:
        """Waits until every replica has loaded the model. It goes on watching them until its loop ends."""
        self._watching = asyncio.create_task(self._watch())
        for link in self._links:
            await link.has_reported.wait()
            if link.health_error:
                raise ConfigError(f"Replica {link.index} did not start: {link.health_error}")
            if link.adapters != self._links[0].adapters:
                raise ConfigError("The files of --lora-modules differ between the replicas' machines.")
        app = guarded_app(self._settings, openapi_url=None)
        app.api_route("/health", methods=["GET", "HEAD"])(self._health)
        app.get("/metrics")(self._metrics)
        app.router.routes.append(Route("/{path:path}", self))
        return app

    async def _watch(self) -> None:
        with closing(self._admission):
            await asyncio.gather(*(link.watch() for link in self._links))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers all other routes."""
        if scope["method"] != "POST":
            return await self._relay(scope, b"", Traces(), send)

        async def answer(ticket: Ticket, data: bytearray, send: Send) -> None:
            traces, body = await ticket.run(lambda: (traces_of(json_object(data), ticket.owner), bytes(data)))
            data.clear()
            await self._relay(scope, body, traces, send)

        return await Exchange(Request(scope, receive), self._settings, self._admission, answer)(
            scope, receive, send
        )

    async def _relay(self, scope: Scope, body: bytes, traces: Traces, send: Send) -> None:
        """A request whose replica is lost goes to another, unless the client has part of the answer."""
        headers = [(name, value) for name, value in scope["headers"] if name not in _KEY_HEADERS]
        portable = {key: scope[key] for key in _SCOPE_KEYS} | {"headers": headers, "owner": cache_owner.get()}
        sent: Message | None = None
        opening = b""

        async def noting_send(message: Message) -> None:
            nonlocal sent, opening
            sent, opening = message, opening or message.get("body", b"")
            await send(message)

        failure, tried = Refusal(503, "No replica is ready; /health has the causes."), set[int]()
        while not sent and len(tried) < _ATTEMPTS and (ready := sorted(set(self._ready()) - tried)):
            with self._affinity.assigned(traces, ready) as index, suppress(ReplicaLost):
                return await self._links[index].relay(portable, body, noting_send)
            tried.add(index)
            failure = Refusal(503, f"Replica {index} was lost while it had this request. Send it again.")
        if not sent:
            raise failure
        if sent.get("more_body"):
            if scope["path"] == "/v1/responses":
                last = failed_event(opening, sent["body"], failure)
            else:
                last = error_event(failure, scope["path"])
            await send({"type": "http.response.body", "body": last})
        return None

    def _ready(self) -> list[int]:
        return [link.index for link in self._links if not link.health_error]

    async def _health(self) -> Response:
        """200 while any replica can serve, so that a load balancer keeps sending."""
        if not self._ready():
            raise Refusal(503, " ".join(f"Replica {link.index}: {link.health_error}" for link in self._links))
        replicas = [{"ready": not link.health_error, "trouble": link.health_error} for link in self._links]
        return json_response({"replicas": replicas})

    async def _metrics(self, request: Request) -> Response:
        reports = await asyncio.gather(*(link.metrics() for link in self._links))
        text = generate_latest(_Merged(self._settings.model_names[0], reports))
        return Response(text + counts_in(request.scope), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Merged:
    """Each replica keeps its own series, since a sum would seem to run backwards when one restarts."""

    def __init__(self, model_name: str, reports: Sequence[Sequence[Metric]]) -> None:
        self._model_name, self._reports = model_name, reports

    def collect(self) -> Iterable[Metric]:
        ready = Metric("foveal:replica_ready", "1 while the replica serves.", "gauge")
        families = {ready.name: ready}
        for index, report in enumerate(self._reports):
            label = {"replica": str(index)}
            ready.add_sample(ready.name, {"model_name": self._model_name, **label}, bool(report))
            for own in report:
                family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                family.samples += [sample._replace(labels=sample.labels | label) for sample in own.samples]
        return families.values()
