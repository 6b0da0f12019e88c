"""What of the replicas' front needs no Ray running."""

import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

from foveal.cluster import serving
from foveal.cluster.traces import Traces
from foveal.server.app import create_app
from foveal.server.protocol.wire import event
from foveal.server.settings import ServerSettings

SETTINGS = ServerSettings(("tiny",), api_keys=("key",))


@pytest.mark.parametrize(("variable", "stops"), [("", False), ("local", False), ("auto", True)])
def test_serve_is_stopped_in_a_cluster_however_it_was_named(monkeypatch, variable, stops):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    stand_ins = {
        "connected": nullcontext,
        "replica_resources": lambda *_: {"num_cpus": 1},
        "_deployed": mock.MagicMock(),
        "_front": mock.Mock(),
        "asyncio": mock.Mock(),
        "_stop_idle_serve": (stop := mock.Mock()),
    }
    with (
        mock.patch.multiple(serving, **stand_ins),
        serving.loaded_replicas("m", SETTINGS, {}, 0, 2, None, None),
    ):
        assert not stop.called
    assert stop.called == stops


def test_a_replicas_document_tells_of_the_key_that_it_does_not_hold():
    setup = serving._setup("model", SETTINGS, {}, 0, 1)
    app = create_app(SimpleNamespace(settings=setup.settings), front_has_keys=setup.front_has_keys)
    assert setup.settings.api_keys == ()
    assert app.openapi()["paths"]["/v1/models"]["get"]["security"] == [{"key": []}]


def test_a_lost_replica_ends_a_stream_of_responses_in_its_own_form():
    front = pytest.importorskip("foveal.cluster.front")
    changes = [
        {"type": "response.created", "response": {"id": "resp_1"}},
        {"type": "response.in_progress"},
        {"type": "response.output_text.delta", "delta": "\ndata: "},
    ]
    events = [event({**each, "sequence_number": i}, each["type"]) for i, each in enumerate(changes)]

    async def relay(_scope, _body, send):
        await send({"type": "http.response.start"})
        for body in (events[0] + events[1], events[2]):
            await send({"type": "http.response.body", "body": body, "more_body": True})
        raise front.ReplicaLost

    link, send = SimpleNamespace(index=0, health_error=None, relay=relay), mock.AsyncMock()
    scope = dict.fromkeys(front._SCOPE_KEYS) | {"path": "/v1/responses", "headers": []}
    with mock.patch.object(front, "ReplicaLink", return_value=link):
        asyncio.run(front.Front(SETTINGS, [None])._relay(scope, b"", Traces(), send))
    heading, _, data = send.call_args.args[0]["body"].partition(b"\ndata: ")
    last = json.loads(data)
    assert (heading, last["sequence_number"], last["response"]["id"]) == (
        b"event: response.failed",
        3,
        "resp_1",
    )
    assert "Replica 0 was lost" in last["response"]["error"]["message"]
