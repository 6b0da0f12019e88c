"""Every address here is that of a server which the test started."""

import json
from unittest import mock

import httpx
import pytest

from foveal.media.limits import DecodeClock
from foveal.models.gemma4.processor import Gemma4Processor
from foveal.server.routes import page
from tests.server.client import CHAT, data_url, image, picture, question, refusal, said, served, video
from tests.support.families import save_family
from tests.support.media_fixtures import card, counter_clip, image_bytes
from tests.support.qwen import save_qwen_vl
from tests.support.server import media_host, serving_here

JSON = {"Content-Type": "application/json"}
PNG = image_bytes(card(64, 64))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    allowed, other = tmp_path_factory.mktemp("allowed"), tmp_path_factory.mktemp("other")
    for folder in (allowed, other):
        (folder / "card.png").write_bytes(PNG)
    (allowed / "link.png").symlink_to(other / "card.png")
    return allowed, other


@pytest.fixture(scope="module")
def _guarded(tiny_smolvlm, folders):
    settings = {
        "api_keys": ("first", "second"),
        "max_body_bytes": 200_000,
        "trust_request_chat_template": True,
    }
    with served(
        tiny_smolvlm,
        settings,
        allowed_local_media_path=folders[0],
        media_limits={"max_pixels": 64 * 64, "max_frames": 8, "max_frames_walked": 9},
        limit_mm_per_prompt={"image": 2},
        mm_processor_kwargs={"size": {"longest_edge": 64}},
        media_io_kwargs={"video": {"num_frames": 16}},
    ) as client:
        yield client


@pytest.fixture
def guarded(_guarded):
    _guarded.headers["Authorization"] = "Bearer second"
    yield _guarded
    _guarded.wait_until_idle()


def on_each_route(client, kind, url, count=1):
    parts, markers = [{"type": f"{kind}_url", f"{kind}_url": url}] * count, f"<{kind}>" * count
    items, raw = (
        [{"type": f"input_{kind}", f"{kind}_url": url}] * count,
        {"text": markers, f"{kind}_data": [url] * count},
    )
    bodies = {
        CHAT: question(*parts),
        **{path: {"messages": said(*parts)} for path in ("/tokenize", "/v1/embeddings", "/pooling")},
        "/v1/responses": {"input": said(*items), "max_output_tokens": 1},
        "/generate": {**raw, "sampling_params": {"max_new_tokens": 1}},
        "/encode": raw,
    }
    return [client.post(path, json=body) for path, body in bodies.items()]


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer firs", "Bearer firstsecond", "Basic first", "first"]
)
def test_every_route_that_works_needs_the_key(guarded, header):
    guarded.headers["Authorization"] = header
    paths = guarded.get("/openapi.json").json()["paths"]
    statuses = {path: guarded.request(method, path).status_code for path in paths for method in paths[path]}
    assert {path for path, status in statuses.items() if status != 401} == {"/health", "/version", "/metrics"}
    assert len(statuses) >= 11
    refusal(guarded.get("/v1/models"), 401)


@pytest.mark.parametrize("header", ["Bearer first", "bearer second"])
def test_each_key_is_accepted(guarded, header):
    assert guarded.post(CHAT, json=question(), headers={"Authorization": header}).status_code == 200


def test_the_page_needs_no_key_and_serves_only_its_own_files(guarded, tmp_path, monkeypatch):
    (folder := tmp_path / "page").mkdir()
    for name in ("page/index.html", "page/app.js", "outside.html"):
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(page, "_FOLDER", folder)
    del guarded.headers["Authorization"]
    index, script = guarded.get("/"), guarded.get("/page/app.js")
    assert (index.text, script.headers["content-type"]) == (
        "page/index.html",
        "text/javascript; charset=utf-8",
    )
    policy = index.headers["content-security-policy"]
    assert "default-src 'self'" in policy
    assert "unsafe" not in policy
    for name in ("..%2Foutside.html", "%2E%2E/outside.html", "%2E%2E/v1/models", "%00"):
        refusal(guarded.get(f"/page/{name}"), 404)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_is_limited_whether_or_not_it_states_its_size(guarded, chunked):
    def post(path, size):
        data = json.dumps(question()).encode().ljust(size)
        return guarded.post(path, content=iter([data]) if chunked else data, headers=JSON)

    assert post(CHAT, 200_000).status_code == 200
    for path, operations in guarded.get("/openapi.json").json()["paths"].items():
        if "post" in operations:
            assert "max-body-bytes" in refusal(post(path, 200_001), 413)["message"]


def test_a_body_of_too_many_values_is_not_parsed(server):
    refusal(server.post(CHAT, content=b'{"messages": [' + b"{}," * 2**20 + b"{}]}", headers=JSON), 413)


def test_a_form_from_another_sites_page_is_refused(server):
    refusal(server.post(CHAT, content=json.dumps(question()), headers={"Content-Type": "text/plain"}), 415)


def test_limits_on_media_hold_on_every_route(guarded):
    for kind, fits, exceeds, name in (
        ("image", picture(0, 64, 64), picture(0, 65, 64), "max_pixels"),
        ("video", data_url(counter_clip(8)), data_url(counter_clip(9)), "max_frames"),
    ):
        assert {response.status_code for response in on_each_route(guarded, kind, fits)} == {200}
        assert all(f"({name})" in refusal(r)["message"] for r in on_each_route(guarded, kind, exceeds))
    assert {response.status_code for response in on_each_route(guarded, "image", data_url(PNG), 2)} == {200}
    for responses, name in (
        (on_each_route(guarded, "image", data_url(PNG), 3), "limit_mm_per_prompt"),
        (on_each_route(guarded, "video", data_url(counter_clip(10))), "max_frames_walked"),
    ):
        assert all(name in refusal(response)["message"] for response in responses)


def test_the_time_for_decoding_is_limited_on_every_route(guarded):
    start = DecodeClock.__init__

    def start_late(clock, limits, *work):
        start(clock, limits, *work)
        clock._spent = limits.decode_seconds + 1

    with mock.patch.object(DecodeClock, "__init__", start_late):
        responses = on_each_route(guarded, "video", data_url(counter_clip(3)))
    assert all("decode_seconds" in refusal(response)["message"] for response in responses)


def test_a_request_may_lower_the_servers_media_options_but_not_raise_them(guarded):
    small, clip = image(data_url(PNG)), video(counter_clip(4))
    lowered = guarded.ask(question(small, mm_processor_kwargs={"size": {"longest_edge": 32}}))
    assert lowered["media"][0]["size"] == [32, 32]
    for field, body in (
        ("mm_processor_kwargs", question(small, mm_processor_kwargs={"size": {"longest_edge": 65}})),
        ("messages", question({**small, "size": {"longest_edge": 65}})),
        ("media_io_kwargs", question(clip, media_io_kwargs={"video": {"num_frames": 17}})),
        ("mm_processor_kwargs", question(clip, mm_processor_kwargs={"num_frames": -1})),
    ):
        error = refusal(guarded.post(CHAT, json=body))
        assert (error["param"], "this server allows" in error["message"]) == (field, True)


def test_no_option_gets_around_anothers_ceiling(tmp_path):
    limits = {"size": {"longest_edge": 56 * 56}, "fps": 2}
    with serving_here(save_qwen_vl(tmp_path, "2"), mm_processor_kwargs=limits) as (_, url):
        large, clip = image(data_url(image_bytes(card(112, 112)))), video(counter_clip(30))
        for part, options, status in (
            (large, {"max_pixels": 28 * 56}, 200),
            (large, {"max_pixels": 112 * 112}, 400),
            (large, {"do_resize": False}, 400),
            (clip, {"fps": 1}, 200),
            (clip, {"do_sample_frames": False}, 400),
        ):
            response = httpx.post(url + CHAT, json=question(part, mm_processor_kwargs=options, max_tokens=1))
            assert (response.status_code, "this server allows" in response.text) == (status, status == 400)


@pytest.mark.parametrize(
    ("family", "name", "allowed", "costlier"),
    [("gemma-e", "max_soft_tokens", 70, 140), ("minicpmv", "downsample_mode", "16x", "4x")],
)
def test_a_ceiling_holds_even_if_the_family_does_not_call_it_costly(
    tmp_path, monkeypatch, family, name, allowed, costlier
):
    monkeypatch.setattr(Gemma4Processor, "costly_options", frozenset())
    with serving_here(save_family(tmp_path, family), mm_processor_kwargs={name: allowed}) as (_, url):
        for value, status in ((allowed, 200), (costlier, 400)):
            body = question(image(), mm_processor_kwargs={name: value}, max_tokens=1)
            response = httpx.post(url + CHAT, json=body)
            assert response.status_code == status
            assert ("this server allows" in response.text) == (status == 400)


def test_local_files_are_off_until_a_root_is_named(server, folders):
    for url in (str(folders[0] / "card.png"), (folders[0] / "card.png").as_uri()):
        assert all(
            "local files are not read" in refusal(r)["message"] for r in on_each_route(server, "image", url)
        )


def test_only_files_under_the_root_are_read(guarded, folders):
    allowed, other = folders
    assert {r.status_code for r in on_each_route(guarded, "image", (allowed / "card.png").as_uri())} == {200}
    for path in (other / "card.png", allowed / "link.png", allowed / "missing.png"):
        error = refusal(guarded.post(CHAT, json=question(image(path.as_uri()))))
        assert error["message"].endswith("is not a readable file in the allowed media folder")


def test_a_private_host_is_reached_only_if_allowed(server, guarded):
    with media_host({"/card": PNG}) as host:
        fetches = server.metric("media_fetch_seconds_count")
        assert server.text(question(image(f"{host.url}/card"))) == server.text(question(image(data_url(PNG))))
        assert server.metric("media_fetch_seconds_count") == fetches + 1
        assert all(
            "public" in refusal(r)["message"] for r in on_each_route(guarded, "image", f"{host.url}/x")
        )
        assert host.stalled == []


def test_a_trusted_template_still_runs_in_the_sandbox(guarded):
    body = {"messages": said("Hi"), "chat_template": "{{ messages[0].role }}: {{ messages[0].content }}!"}
    assert guarded.prompt_of(body) == "user: Hi!"
    prying = question(chat_template="{{ messages.__class__.__mro__ }}")
    assert "__class__" in refusal(guarded.post(CHAT, json=prying))["message"]
