"""The OpenAPI document against the server, with requests that schemathesis makes from it."""

import json
import os
import random
from collections import Counter, defaultdict
from unittest import mock

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode, checks

from foveal.errors import MediaError
from foveal.media import downloads
from tests.server.client import CHAT, image, picture, question, said, served
from tests.support.reading import reading_as

# Of some hundred boundary cases a route. FOVEAL_FUZZ_CASES=10000 sends them all, in a minute.
CASES = int(os.environ.get("FOVEAL_FUZZ_CASES", 50))
SERVED = {
    CHAT: question("Hi", max_tokens=1),
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": said("Hi"), "max_tokens": 1},
    "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 1}},
    "/encode": {"text": "Hi"},
    "/v1/convert": {"file_data": picture(), "stream": False},
    "/v1/embeddings": {"input": "Hi"},
    "/pooling": {"input": "Hi"},
    "/tokenize": {"messages": said("Hi")},
    "/detokenize": {"tokens": [1]},
}
CHECKS = [
    checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def server(tiny_smolvlm):
    """Its short context keeps answers short. No made-up URL is fetched, and no page is read."""
    with (
        mock.patch.object(downloads, "fetch", side_effect=MediaError("nothing is fetched")),
        reading_as(defaultdict(list)),
        served(tiny_smolvlm, {"api_keys": ("key",)}, max_model_len=48) as client,
    ):
        client.headers["Authorization"] = "Bearer key"
        yield client
        client.wait_until_idle()


@pytest.fixture(scope="module")
def api(server):
    return schemathesis.openapi.from_dict(server.get("/openapi.json").json())


def is_described(api, path, body):
    document = api.raw_schema
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator({**schema, "components": document["components"]}).is_valid(body)


def checked_status(server, case):
    request = case.as_transport_kwargs(str(server.base_url))
    content = json.dumps(case.body) if case.method == "POST" else None
    headers = {"Content-Type": "application/json"}
    response = server.request(case.method, request["url"], content=content, headers=headers)
    case.validate_response(response, checks=CHECKS)
    return response.status_code


def boundary_changes(api, operation):
    """Each case departs from one template, whose empty prompt would have them all refused."""
    cases = api.iter_coverage_cases(
        operation, generation_modes=list(GenerationMode), generation_config=api.config.generation
    )
    bodies = [case.body for case in cases if isinstance(case.body, dict)]
    uses = Counter(json.dumps(field) for body in bodies for field in body.items())
    changes = (dict(f for f in body.items() if uses[json.dumps(f)] < len(bodies) / 4) for body in bodies)
    return list({json.dumps(change): change for change in changes}.values())


def test_the_document_is_valid_and_says_which_routes_need_the_key(api):
    api.validate()
    paths = api.raw_schema["paths"]
    open_paths = {path for path in paths for operation in paths[path].values() if "security" not in operation}
    assert open_paths == {"/health", "/version", "/metrics"}


@pytest.mark.parametrize("path", SERVED)
def test_what_the_document_forbids_is_refused_and_no_boundary_is_the_servers_fault(server, api, path):
    operation, statuses = api[path]["POST"], set()
    changes = boundary_changes(api, operation)
    for change in [{}, *random.Random(0).sample(changes, min(CASES, len(changes)))]:
        body = SERVED[path] | change
        statuses.add(status := checked_status(server, operation.Case(body=body)))
        assert status != 200 or is_described(api, path, body), change
    assert {200, 400} <= statuses


@settings(max_examples=CASES, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_described_request_is_the_servers_fault(server, api, data):
    case = data.draw(api.as_strategy())
    if isinstance(case.body, dict):
        case.body.pop("model", None)  # or nearly all would end at its 404
    assert checked_status(server, case) in (200, 400, 403, 404)


CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        (CHAT, question(image(detail="low"), "Hi"), question(image(detail="some"))),
        (CHAT, question({"type": "image", "url": picture()}), question({"type": "input_audio"})),
        (
            CHAT,
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [CALL]}]},
            {"messages": [{"role": "owl", "content": "Hi"}]},
        ),
        (CHAT, question(top_p=1, stream=None, chat_id=1), question(top_p=0)),
        (CHAT, question(structured_outputs={"regex": "a"}), question(structured_outputs={"regex": 1})),
        (
            "/v1/responses",
            {"input": said({"type": "input_image", "image_url": picture()})},
            {"input": [{"type": "item_reference"}]},
        ),
    ],
)
def test_the_document_looks_inside_messages_and_options(api, path, good, bad):
    assert is_described(api, path, good)
    assert not is_described(api, path, bad)
