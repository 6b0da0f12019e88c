"""Replicas in real processes. The tests of one server run in order, and the last of them ends it."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import transformers

from foveal import LLM, ConfigError, LoRARequest
from foveal.cli.serve import serve as serve_command
from tests.server.client import CHAT, Client, image, joined, picture, question, refusal, said
from tests.server.command import entries
from tests.support.adapters import save_adapter
from tests.support.engines import greedy
from tests.support.server import failure, server_process, wait_until

ENDLESS = {"max_tokens": 800, "n": 128}


@pytest.fixture(scope="module")
def adapter(tiny_smolvlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(transformers.AutoModelForImageTextToText.from_pretrained(tiny_smolvlm), folder, "all-linear")
    return folder


@pytest.fixture(scope="module")
def pair(tiny_smolvlm, adapter):
    """Starts a Ray of its own, as a user's server would."""
    flags = ["--data-parallel-size", 2, "--api-key", "none", "second", "--lora-modules", f"owl={adapter}"]
    flags += ["--served-model-name", "tiny", "--max-body-bytes", 2**20]
    with server_process(tiny_smolvlm, *flags) as (process, url), Client(url) as client:
        client.headers["Authorization"] = "Bearer none"
        client.process = process
        yield client


def each(client, name, **labels):
    return [client.metric(name, replica=replica, **labels) for replica in "01"]


def readiness(client):
    return [replica["ready"] for replica in client.get("/health").json()["replicas"]]


def family(client):
    return psutil.Process(client.process.pid).children(recursive=True)


def replica_process(client, index):
    for process in family(client):
        with suppress(psutil.NoSuchProcess):
            if f"-{client.base_url.port}-{index}:Replica" in " ".join(process.cmdline()):
                return process
    raise AssertionError(f"replica {index} has no process")


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_api_is_that_of_one_server(pair, tiny_smolvlm, adapter):
    llm = LLM(tiny_smolvlm)
    for seed, (model, request) in enumerate([("tiny", None), *[("owl", LoRARequest("owl", 1, adapter))] * 2]):
        body = question(image(picture(seed)), model=model)
        expected = llm.chat(body["messages"], greedy(6), lora_request=request)[0].outputs[0].text
        assert pair.text(body) == joined(pair.chunks(body)) == expected
    assert each(pair, "request_success_total", finished_reason="length") == [4, 2]
    assert [card.id for card in pair.openai.models.list()] == ["tiny", "owl"]
    assert "<html" in pair.get("/").text
    assert CHAT in pair.get("/openapi.json").json()["paths"]
    assert refusal(pair.post(CHAT, json=question(top_p=2)))["param"] == "top_p"
    refusal(pair.post(CHAT, content="{", headers={"Content-Type": "application/json"}))
    refusal(pair.post(CHAT, json=question("x" * 2**20)), 413)
    refusal(pair.post(CHAT, json=question(), headers={"Authorization": "Bearer other"}), 401)
    refusal(pair.post("/v1/unload_lora_adapter", json={"lora_name": "owl"}), 403)
    refusal(pair.get("/nowhere"), 404)


def test_the_replicas_keep_each_keys_caches_apart(pair):
    def cached(key):
        reply = pair.post(CHAT, json=question("A secret. " * 8), headers={"Authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached("none"), cached("none") > 0) == (0, True)
    # With nothing to go by, the front sends a request to the replica that has waited longest for a new one.
    pair.ask(question("Something else."))
    before = each(pair, "prompt_tokens_total")
    assert cached("second") == 0
    between = each(pair, "prompt_tokens_total")
    assert cached("none") > 0
    after = each(pair, "prompt_tokens_total")
    assert (between[0] > before[0]) == (after[0] > between[0])  # One replica served both.


def test_the_front_logs_what_a_replica_did(pair):
    replies = [pair.post(CHAT, json=question(**fields)) for fields in ({"stream": True}, {"top_p": 2})]
    by_id = {entry["id"]: entry for entry in entries(pair.process.read_log().splitlines())}
    answered, refused = (by_id[reply.headers["x-request-id"]] for reply in replies)
    assert (answered["completion_tokens"], refused["field"]) == ("6", "top_p")
    assert pair.metric("http_requests_total", route=CHAT, status="400") >= 1


def test_follow_up_questions_hit_the_cache(pair):
    def converse(seed):
        """Two more turns, and then the same image in a new conversation."""
        first = said(image(picture(seed)), "What is this?")
        second = [
            *first,
            {"role": "assistant", "content": pair.text(question(messages=first))},
            *said("Why?"),
        ]
        third = [*second, {"role": "assistant", "content": "Because."}, *said("Where?")]
        replies = [
            pair.ask(question(messages=m)) for m in (second, third, said(image(picture(seed)), "Who?"))
        ]
        return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 100 for reply in replies]

    before = each(pair, "prompt_tokens_total")
    with ThreadPoolExecutor(8) as pool:
        hits = [hit for found in pool.map(converse, range(100, 132)) for hit in found]
    shares = [now - then for now, then in zip(each(pair, "prompt_tokens_total"), before, strict=True)]
    print(f"{sum(hits)} of {len(hits)} hit the cache; prompt tokens by replica: {shares}")
    assert sum(hits) >= 0.9 * len(hits)
    assert min(shares) > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_replica(pair, stream):
    def aborted():
        return sum(each(pair, "request_success_total", finished_reason="abort"))

    before = aborted()
    with pair.connection(question(stream=stream, **ENDLESS)):
        wait_until(lambda: any(each(pair, "num_requests_running")))
    wait_until(lambda: aborted() == before + ENDLESS["n"])
    wait_until(lambda: not any(each(pair, "request_memory_bytes")))


def test_when_a_replica_is_killed_the_other_serves_until_it_is_back(pair):
    bodies = [question(image(picture(seed)), max_tokens=20) for seed in range(200, 208)]
    expected = list(map(pair.text, bodies))  # each replica now holds half of them
    doomed = {**bodies[0], "stream": True, **ENDLESS}
    with pair.stream("POST", CHAT, json=doomed) as response, ThreadPoolExecutor(4) as pool:
        victim = [bool(count) for count in each(pair, "num_requests_running")].index(True)
        process = replica_process(pair, victim)
        replies = [pool.submit(pair.text, body) for body in bodies * 3]
        wait_until(lambda: pair.metric("num_requests_waiting", replica=str(victim)) > ENDLESS["n"] // 2)
        process.kill()
        *_, last = filter(None, response.iter_lines())
        assert json.loads(last[6:])["error"]["code"] == 503
        wait_until(lambda: readiness(pair) == [index != victim for index in (0, 1)])
        assert each(pair, "replica_ready") == [index != victim for index in (0, 1)]
        assert [reply.result() for reply in replies] == expected * 3
    wait_until(lambda: all(readiness(pair)), 300)
    assert replica_process(pair, victim) != process
    for seed in range(2):
        pair.text(question(str(seed), model="owl"))
    assert pair.metric("request_success_total", replica=str(victim), finished_reason="length") == 1


def test_a_terminated_server_drains_and_leaves_no_process(pair):
    processes = family(pair)
    ids = {pair.process.pid, *(process.pid for process in processes)}
    listening = {c.laddr.ip for c in psutil.net_connections() if c.pid in ids and c.status == "LISTEN"}
    assert {host.removeprefix("::ffff:") for host in listening} <= {"127.0.0.1", "::1"}
    with pair.stream("POST", CHAT, json=question(stream=True, max_tokens=500)) as response:
        pair.process.terminate()
        assert list(filter(None, response.iter_lines()))[-1] == "data: [DONE]"
    assert pair.process.wait(120) == 0
    wait_until(lambda: not any(map(is_running, processes)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_replica_that_cannot_load_stops_the_start_and_leaves_the_cluster_clean(local_ray, tmp_path):
    from ray import serve

    line = failure(tmp_path, "--port", 0, "--ray-address", local_ray)
    assert line == f"foveal: Replica 0 did not start: {tmp_path} has no config.json."
    assert not serve.status().applications


def test_loading_adapters_at_run_time_is_refused():
    with pytest.raises(
        ConfigError, match="--allow-runtime-lora-updating cannot go with --data-parallel-size"
    ):
        serve_command(["model", "--port=0", "--data-parallel-size=2", "--allow-runtime-lora-updating"])
