"""Who gets in by default, and what one caller can learn of another."""

import json

import pytest

from foveal.server.hosts import HostGuard
from foveal.server.settings import ServerSettings
from tests.server.client import CHAT, image, picture, question, refusal, served
from tests.server.command import command_serving
from tests.support.installs import CHECKOUT
from tests.support.server import failure


@pytest.mark.parametrize(
    "host", ["site.test:8000", "localhost.site.test", "127.0.0.1.site.test", "[site.test]"]
)
def test_a_foreign_host_is_refused_on_every_route(server, host):
    headers = {"Host": host}
    responses = [server.get(path, headers=headers) for path in ("/", "/metrics", "/v1/models")]
    for response in (*responses, server.post(CHAT, json=question(), headers=headers)):
        assert "--allowed-hosts" in refusal(response, 403)["message"]


@pytest.mark.parametrize("host", ["localhost:9", "LOCALHOST.", "app.localhost", "[::1]:8000", "192.0.2.7"])
def test_addresses_and_local_names_are_served(server, host):
    assert server.get("/v1/models", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    ("settings", "own_address", "is_served"),
    [
        ({}, "::ffff:127.0.0.1", False),
        ({}, "192.0.2.7", True),
        ({"api_keys": ("key",)}, "127.0.0.1", True),
        ({"api_keys": ("key",), "allowed_hosts": ("other.test",)}, "192.0.2.7", False),
        ({"allowed_hosts": ("*",)}, "127.0.0.1", True),
    ],
)
def test_where_the_host_is_checked(settings, own_address, is_served):
    scope = {"server": (own_address, 8000), "path": "/", "headers": [(b"host", b"site.test")]}
    assert (HostGuard(None, ServerSettings(("m",), **settings))._fault(scope) is None) == is_served


def test_the_flag_adds_names_and_a_proxy_does_not_open_the_adapter_routes(tiny_llama):
    flags = "--allow-runtime-lora-updating", "--allowed-hosts", "Site.test", "*.inner.test"
    with command_serving(tiny_llama, *flags) as (_, client):
        hosts = "site.test:443", "a.inner.test", "localhost", "a.site.test"
        assert [client.get("/health", headers={"Host": h}).status_code for h in hosts] == [200, 200, 200, 403]
        path, body = "/v1/unload_lora_adapter", {"lora_name": "a"}
        assert client.post(path, json=body).status_code == 404
        passed_on = client.post(path, json=body, headers={"X-Forwarded-For": "192.0.2.7"})
        assert "--api-key" in refusal(passed_on, 403)["message"]


def test_the_containers_command_and_open_adapter_routes_need_a_key(tiny_llama, monkeypatch):
    monkeypatch.delenv("FOVEAL_API_KEY", raising=False)
    _, _, *flags = json.loads((CHECKOUT / "Dockerfile").read_text().rpartition("\nCMD ")[2])
    for each in (flags, ["--host", "0.0.0.0", "--allow-runtime-lora-updating"]):
        assert "Set FOVEAL_API_KEY" in failure(tiny_llama, "--port", 0, *each)


def test_each_key_has_its_own_caches(tiny_smolvlm):
    def cached(key, **fields):
        body = question(image(picture()), "A secret. " * 8, **fields)
        reply = server.post(CHAT, json=body, headers={"X-Api-Key": key}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["media"][0]["num_cached_units"]

    with served(tiny_smolvlm, {"api_keys": ("one", "two")}) as server:
        assert cached("one") == cached("two") == cached("two", cache_salt="key 0") == (0, 0)
        assert all((*cached("one"), *cached("two")))
        assert cached("one", cache_salt="a") == cached("two", cache_salt="a") == (0, 0)
