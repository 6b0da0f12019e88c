"""What an operator sees of a real server process, and the flags that fit it into a deployment."""

import re
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from foveal.server.access_log import route_of
from tests.server.client import CHAT, Client, image, picture, question
from tests.server.command import command_serving, entries, notices, ready_url
from tests.support.processes import before_call, finished, started
from tests.support.server import save_certificate, wait_until

KEY, ORIGIN, SECRET = "0123", "https://app.example.com", "zanzibar"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


def fail_quoting_a_client():
    raise RuntimeError("one\nfoveal: time=forged \x1b[2J")


@pytest.fixture(scope="module")
def running(tiny_smolvlm, tmp_path_factory):
    """Its settings come from a file as Notepad saves it, and one flag overrides that."""
    config = tmp_path_factory.mktemp("config") / "foveal.yaml"
    text = f"""# for the tests
model: {tiny_smolvlm}
api-key: {KEY}
served_model_name: [no, owl]
max-model-len: 100
root-path: /foveal/
allowed-origins: ["{ORIGIN}"]
media-limits:
  max_pixels: 10000
enable-prefix-caching: yes
seed:
disable-access-log-for-endpoints: /health,/metrics
"""
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    first = partial(
        before_call, "foveal.engine.public_tokenizer.PublicTokenizer.decode", 1, fail_quoting_a_client
    )
    flags = "--config", config, "--port", 0, "--max-model-len", 1000
    with started("serve", *flags, first=first) as command, Client(ready_url(command)) as client:
        client.headers.update(AUTHORISED)
        yield command, client


def entry_of(command, response):
    (entry,) = (each for each in entries(command.lines) if each["id"] == response.headers["x-request-id"])
    return entry


def test_a_file_sets_flags_and_the_command_line_wins(running):
    cards = running[1].get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("no", 1000), ("owl", 1000)]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_is_logged_with_its_tokens_and_times(running, stream):
    command, client = running
    usage = client.ask(body := question(image(), SECRET))["usage"]
    response = client.post(CHAT, json=body | {"stream": stream}, headers={"X-Request-Id": f"mine-{stream}"})
    entry = entry_of(command, response)
    assert datetime.fromisoformat(entry.pop("time")).tzinfo
    times = [float(entry.pop(f"{name}_s")) for name in ("queue", "first_token", "total")]
    assert (times, 0.9 < float(entry.pop("cached")) < 1) == (sorted(times), True)
    assert entry == {
        "id": f"mine-{stream}",
        "client": "127.0.0.1",
        "method": "POST",
        "route": CHAT,
        "status": "200",
        **{name: str(usage[name]) for name in ("prompt_tokens", "completion_tokens")},
    }


def test_a_refusal_is_logged_with_its_cause_and_without_what_was_sent(running):
    command, client = running
    post = partial(client.post, CHAT)
    cases = [
        (post(json=question(top_p=SECRET)), "400", "The body is invalid.", "top_p"),
        (
            post(json={"messages": [{"role": SECRET, "content": ""}]}),
            "400",
            "The body is invalid.",
            "messages",
        ),
        (post(json=question(SECRET * 999)), "400", "The prompt is too long.", "messages"),
        (post(json=question(image(f"file:///{SECRET}"))), "400", "Media cannot be read.", "messages"),
        (post(json=question(image(picture(0, 200, 200)))), "400", "Media exceeds max_pixels.", "messages"),
        (post(json=question(model=SECRET)), "404", "There is no such route, model or adapter.", "model"),
        (client.get(f"/{SECRET}?key={KEY}"), "404", "There is no such route, model or adapter.", None),
        (post(content=SECRET), "415", "The header Content-Type must be application/json.", None),
    ]
    for response, *expected in cases:
        assert list(map(entry_of(command, response).get, ("status", "cause", "field"))) == expected
    wrong = post(json=question(), headers={"Authorization": f"Bearer {SECRET}"})
    assert (entry_of(command, wrong)["route"], entry_of(command, wrong)["status"]) == (CHAT, "401")
    assert not re.search(rf"{SECRET}|base64|[ =]{KEY}\b", "\n".join(command.lines))


def test_nothing_sent_forges_a_line_or_a_field(running):
    command, client = running
    before, forged = len(entries(command.lines)), 'a"status=200'
    assert (
        entry_of(command, client.get("/x%0Afoveal:%20time=1", headers={"X-Request-Id": forged}))["status"]
        == "404"
    )
    for unfit in ("two words", "x" * 129, b"\xe9"):
        made = client.get("/version", headers={"X-Request-Id": unfit}).headers["x-request-id"]
        assert re.fullmatch("[0-9a-f]{32}", made)
    assert client.post("/detokenize", json={"tokens": [1]}).status_code == 500
    assert len(entries(command.lines)) == before + 5
    assert "    foveal: time=forged \\x1b[2J" in command.lines


def test_a_client_that_leaves_is_logged(running):
    command, client = running
    with client.connection(question(), withheld=10):
        client.get("/version")
    (entry,) = wait_until(lambda: [each for each in entries(command.lines) if each["status"] == "499"])
    assert entry["cause"] == "The connection closed before the reply had ended."


def test_statuses_are_counted_by_route_even_where_they_are_not_logged(running):
    command, client = running
    for path in ("/health", "/health", "/v1/models/a", "/v1/models/b"):
        client.get(path)
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (s for family in families for s in family.samples if s.name == "foveal:http_requests_total")
    counts = {(sample.labels["route"], sample.labels["status"]): sample.value for sample in samples}
    assert (counts["/health", "200"], counts["/v1/models/{name}", "404"]) == (2, 2)
    assert "/health" not in {entry["route"] for entry in entries(command.lines)}


def test_every_route_is_logged_by_its_name(server):
    paths = list(server.get("/openapi.json").json()["paths"])
    assert list(map(route_of, paths)) == paths


def test_a_prefix_may_be_there_or_not_and_opens_nothing(running):
    _, client = running
    assert client.post(f"/foveal{CHAT}", json=question()).status_code == 200
    assert client.get("/foveal").headers["location"] == "/foveal/"
    assert client.get("/foveal/openapi.json").json()["servers"] == [{"url": "/foveal"}]
    statuses = [httpx.get(client.base_url.join(f"/foveal{path}")).status_code for path in ("/", "/v1/models")]
    assert statuses == [200, 401]


def test_only_named_origins_are_let_in_and_a_preflight_needs_no_key(running):
    url = running[1].base_url.join(CHAT)
    allowed, other = (
        httpx.options(url, headers={"Origin": each, **PREFLIGHT}) for each in (ORIGIN, "https://b.example")
    )
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert "authorization" in allowed.headers["access-control-allow-headers"]
    assert (other.status_code, other.headers.get("access-control-allow-origin")) == (400, None)
    refused = httpx.post(url, json=question(), headers={"Origin": ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)
    assert "X-Request-Id" in refused.headers["access-control-expose-headers"]


def test_by_default_no_origin_is(server):
    response = server.options(CHAT, headers={"Origin": ORIGIN, **PREFLIGHT})
    assert (response.status_code, [name for name in response.headers if "access-control" in name]) == (
        405,
        [],
    )


def wait_for(path, then_fail):
    wait_until(path.exists)
    if then_fail:
        raise OSError("The disk is gone.")


@pytest.mark.parametrize("fails", [False, True])
def test_while_it_loads_health_says_so_and_requests_wait(tiny_llama, tmp_path, fails):
    hold = partial(wait_for, go := tmp_path / "go", fails)
    first = partial(before_call, "foveal.ops.cpu_backend.CpuBackend.pack_as", 1, hold)
    with started("serve", tiny_llama, "--port", 0, first=first) as command, ThreadPoolExecutor(1) as pool:
        wait_until(lambda: "Reading the weights" in "".join(command.lines))
        with Client("http://" + re.search(r"/health at (\S+)", command.lines[0])[1]) as client:
            reply = pool.submit(client.post, CHAT, json=question())
            for _ in range(5):
                health = client.get("/health")
            assert (health.status_code, health.json()["error"]["message"]) == (503, "The model is loading.")
            assert not reply.done()
            go.touch()
            assert reply.result().status_code == (503 if fails else 200)
            if fails:
                assert (command.wait(), command.lines[-1]) == (1, "foveal: The disk is gone.")
            else:
                assert client.get("/health").status_code == 200


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    save_certificate(folder := tmp_path_factory.mktemp("tls"))
    lock = "openssl pkey -in key.pem -aes128 -passout pass:word -out locked"
    subprocess.run(lock.split(), cwd=folder, check=True)
    return folder


def test_it_speaks_tls_and_can_keep_quiet(tiny_llama, certificate):
    flags = (
        "--ssl-certfile",
        certificate / "cert.pem",
        "--ssl-keyfile",
        certificate / "key.pem",
        "--disable-uvicorn-access-log",
    )
    with command_serving(tiny_llama, *flags) as (command, plain):
        url, trust = plain.base_url.join(CHAT), ssl.create_default_context(cafile=certificate / "cert.pem")
        assert url.scheme == "https"
        assert httpx.post(url, json=question(stream=True), verify=trust).text.endswith("[DONE]\n\n")
        with pytest.raises(httpx.TransportError):
            httpx.get(url.copy_with(scheme="http"))
        command.process.terminate()
        assert (command.wait(), notices(command), entries(command.lines)) == (0, ["foveal: Stopping."], [])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-certfile {0}/cert.pem --ssl-keyfile {0}/locked", "has a password"),
        ("--ssl-certfile {0}/key.pem --ssl-keyfile {0}/cert.pem", "must be a certificate and its own key"),
        ("--ssl-certfile {0}/absent", "No such file"),
        ("--ssl-keyfile {0}/key.pem", "needs --ssl-certfile"),
        ("--root-path foveal", "a path such as /foveal"),
        ("--disable-access-log-for-endpoints health", "routes with commas between"),
        ("--root-path /v1", "begins no route"),
        ('--allowed-origins ["https://a.example/"]', "with no path"),
    ],
)
def test_a_bad_flag_is_refused_in_one_line(certificate, flags, cause):
    status, _, [line] = finished("serve", "./absent", "--port", 0, *flags.format(certificate).split())
    assert (status != 0, cause in line) == (True, True), line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-model-lenght: 9", "line 1 of .* names no flag. Did you mean max-model-len?"),
        ("port: 1\nport: 2", "sets port twice"),
        ("api-key:", "--api-key is empty"),
        ("api-key: []", "--api-key is empty"),
        (f"api-key: '{SECRET}", "not valid YAML, at line 1"),
        ("- port", "must have a flag and its value on each line"),
        ("max-num-seqs: many", "'many' is not a valid integer"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, text, cause):
    (config := tmp_path / "foveal.yaml").write_text(text)
    status, _, [line] = finished("serve", "./absent", "--port", 0, "--config", config)
    assert (status, bool(re.search(cause, line)), SECRET in line) == (2, True, False), line
