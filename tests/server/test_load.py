"""Clients that leave, queues that fill, and work that hangs."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

from foveal.core.units import Unit
from foveal.engine.aio import memory_budget, watchdog
from foveal.engine.aio.admission import Ticket
from foveal.media import image as image_module
from foveal.media.limits import DecodeClock
from foveal.server import connections
from tests.server.client import CHAT, data_url, image, joined, picture, question, refusal, served, video
from tests.support.media_fixtures import card, counter_clip, image_bytes
from tests.support.server import latched, media_host, wait_until

LONG = {"max_tokens": 800, "n": 2}


def aborted(server):
    return server.metric("request_success_total", finished_reason="abort")


def after_steps(server, count):
    """Lets the engine take that many steps, and holds it in the next until the block ends."""
    stack, execute, steps = ExitStack(), server.core._execute, []
    later = mock.Mock(execute=execute)
    held = stack.enter_context(latched(later, "execute"))

    def counted(step):
        steps.append(step)
        return (execute if len(steps) <= count else later.execute)(step)

    stack.enter_context(mock.patch.object(server.core, "_execute", counted))
    return stack, held, steps


# A step encodes at most 16 of these tiles, so the first holds only a part of the prompt.
@pytest.mark.parametrize("steps_before", [0, 1, 5], ids=["encode", "prefill", "generation"])
@pytest.mark.parametrize("stream", [True, False])
def test_leaving_stops_all_samples_by_the_next_step(server, steps_before, stream):
    body = question(*(image(picture(seed)) for seed in range(3)), logprobs=True)
    cold, before = server.ask(body)["choices"], aborted(server)
    server.forget()
    stack, held, steps = after_steps(server, steps_before)
    with stack:
        with server.connection({**body, **LONG, "stream": stream}):
            wait_until(lambda: held)
        wait_until(lambda: not server.service.llm.admission.tickets)
    server.wait_until_idle()
    assert (len(steps), aborted(server)) == (steps_before + 1, before + 2)
    assert server.ask(body)["choices"] == cold


def test_leaving_a_batch_stops_each_prompt(server):
    before = aborted(server)
    stack, held, _ = after_steps(server, 20)
    with stack:
        with server.connection({"prompt": ["a", "b", "c"], "ignore_eos": True, **LONG}, "/v1/completions"):
            wait_until(lambda: held and not server.metric("num_requests_waiting"))
        wait_until(lambda: not server.service.llm.admission.tickets)
    server.wait_until_idle()
    assert aborted(server) == before + 6


def test_leaving_during_the_upload_frees_the_body(server):
    with server.connection(question(image()), withheld=10):
        assert wait_until(lambda: server.metric("request_memory_bytes")) > len(picture())
    server.wait_until_idle()


def test_leaving_cuts_the_download(server):
    with media_host() as host:
        with server.connection(question(image(f"{host.url}/slow"))):
            wait_until(lambda: host.stalled)
        assert wait_until(lambda: host.hung_up) == ["/slow"]


def test_leaving_stops_the_decoder_and_its_memory_counts_until_then(server):
    body = question(*(image(picture(seed)) for seed in range(3)))
    with latched(image_module, "flatten") as decoded:
        with server.connection(body):
            wait_until(lambda: decoded)
        wait_until(lambda: not server.metric("num_requests_waiting"))
        assert server.service.llm.admission.budget.pixel_bytes > 0
    server.wait_until_idle()
    assert len(server.service.llm._engine._planner.processor_cache._entries) == 1
    resent = server.text(body)
    server.forget()
    assert resent == server.text(body)


def test_leaving_stops_the_scan_of_a_video(server):
    ticks, check, body = [], DecodeClock.check, question(video(counter_clip(30)), logprobs=True)
    with mock.patch.object(DecodeClock, "check", lambda clock: (check(clock), ticks.append(1))):
        with latched(DecodeClock, "check") as held:
            with server.connection(body):
                wait_until(lambda: held)
            wait_until(lambda: not server.metric("num_requests_waiting"))
        server.wait_until_idle()
    assert ticks == []
    resent = server.ask(body)["choices"]
    server.forget()
    assert resent == server.ask(body)["choices"]


def test_a_client_that_stalls_is_let_go(server, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.2)
    with server.connection(question(), withheld=10) as stream:
        assert stream.recv(100).startswith(b"HTTP/1.1 408")
    # This reply is far larger than the sockets' buffers, and is never read.
    with server.connection(
        question(stream=True, n=16, max_tokens=900, logprobs=True, top_logprobs=20)
    ) as stream:
        assert stream.recv(100).startswith(b"HTTP/1.1 200")
        server.wait_until_idle()


@pytest.mark.parametrize("stage", ["open_reader", "flatten"], ids=["probing", "decoding"])
def test_others_are_served_while_media_is_being_read(server, stage):
    with ThreadPoolExecutor(1) as pool:
        with latched(image_module, stage) as held:
            slow = pool.submit(server.ask, question(image()))
            wait_until(lambda: held)
            assert server.get("/health").status_code == 200
            assert joined(server.chunks(question())) == server.text(question())
            assert not slow.done()
        assert len(slow.result()["media"]) == 1


def test_stalled_downloads_hold_up_no_one_else(server):
    with media_host({"/card": image_bytes(card())}) as host, ExitStack() as stack:
        for _ in range(15):
            stack.enter_context(server.connection(question(image(f"{host.url}/slow"))))
        wait_until(lambda: len(host.stalled) == 15)
        for url in (f"{host.url}/card", picture()):
            assert len(server.ask(question(image(url)))["media"]) == 1
        assert host.hung_up == []


def test_each_stalled_download_and_decoder_has_a_deadline(tiny_smolvlm):
    limits = {"fetch_seconds": 0.3, "decode_seconds": 1}
    with served(tiny_smolvlm, media_limits=limits, allowed_media_domains=["127.0.0.1"]) as server:
        with media_host() as host, ThreadPoolExecutor(15) as pool:
            bodies = [question(image(f"{host.url}/slow"))] * 15
            replies = list(pool.map(lambda body: server.post(CHAT, json=body), bodies))
        assert all("took more than" in refusal(reply)["message"] for reply in replies)
        with latched(image_module, "flatten"):
            assert "took more than 1 s" in refusal(server.post(CHAT, json=question(image())))["message"]
        server.wait_until_idle()


def test_a_full_queue_says_when_to_come_back(tiny_smolvlm):
    with served(tiny_smolvlm, {"max_num_queued_reqs": 2}) as server, ThreadPoolExecutor(2) as pool:
        with latched(server.core, "_execute"):
            admitted = [pool.submit(server.text, question()) for _ in range(2)]
            wait_until(lambda: server.holdings()[0] == 2)
            turned_away = server.post(CHAT, json=question())
            assert server.get("/health").status_code == 200
        refusal(turned_away, 429)
        assert turned_away.headers["retry-after"] == "1"
        assert admitted[0].result() == admitted[1].result() == server.text(question())


@pytest.mark.parametrize("stream", [False, True])
def test_a_place_in_the_queue_is_free_once_its_reply_is_sent(tiny_smolvlm, stream):
    with served(tiny_smolvlm, {"max_num_queued_reqs": 1}) as server:
        with mock.patch.object(Ticket, "__exit__", return_value=None):
            statuses = [server.post(CHAT, json=question(stream=stream)).status_code for _ in range(2)]
        for ticket in list(server.service.llm.admission.tickets):
            ticket.loop.call_soon_threadsafe(ticket.__exit__)
        assert statuses == [200, 200]


def test_waiting_requests_hold_compressed_bytes_and_those_are_bounded(tiny_smolvlm):
    capacity, count = 3_000_000, 60
    bodies = [question(image(picture(seed)), max_tokens=1) for seed in range(count)]
    fitting = capacity // 2 // (2 * len(picture()))
    with (
        served(tiny_smolvlm, {"request_memory_bytes": capacity}) as server,
        ThreadPoolExecutor(count) as pool,
    ):
        decode = mock.Mock(wraps=image_module.flatten)
        with latched(server.core, "_execute"), mock.patch.object(image_module, "flatten", decode):
            replies = []
            for body in bodies:  # one by one, so that uploads do not crowd each other out
                replies.append(pool.submit(server.post, CHAT, json=body))
                wait_until(lambda: sum(r.done() for r in replies) + server.holdings()[0] == len(replies))
            wait_until(lambda: decode.call_count >= memory_budget.MAX_DECODED_AHEAD)
            assert decode.call_count == memory_budget.MAX_DECODED_AHEAD < server.holdings()[0]
            assert server.metric("request_memory_bytes") <= capacity
        statuses = [reply.result().status_code for reply in replies]
        assert set(statuses) == {200, 429}
        assert memory_budget.MAX_DECODED_AHEAD < statuses.count(200) <= fitting
        server.wait_until_idle()


def test_input_beyond_the_whole_budget_is_refused_and_such_pixels_run_alone(tiny_smolvlm):
    large = image_bytes(card(1000, 1000))
    with (
        served(
            tiny_smolvlm, {"request_memory_bytes": 200_000}, allowed_media_domains=["127.0.0.1"]
        ) as server,
        media_host({"/big": large.ljust(200_000, b"\0")}) as host,
        ThreadPoolExecutor(2) as pool,
    ):
        refusal(server.post(CHAT, json=question(image(picture(0, 200, 200)))), 413)
        download = server.post(CHAT, json=question(image(f"{host.url}/big")))
        assert "request-memory-bytes" in refusal(download)["message"]
        with latched(image_module, "flatten") as decoding:
            replies = [pool.submit(server.text, question(image(data_url(large)))) for _ in range(2)]
            wait_until(lambda: decoding and server.service.llm.admission.budget._waiting)
            assert len(decoding) == 1
        assert replies[0].result() == replies[1].result()


def test_pixels_die_with_their_request_without_the_collector(tiny_smolvlm):
    made, make = [], Unit.of

    def tracked(*arguments):
        made.append(weakref.ref(unit := make(*arguments)))
        return unit

    with served(tiny_smolvlm, mm_processor_cache_gb=0) as server, mock.patch.object(Unit, "of", tracked):
        gc.disable()
        try:
            for seed in range(30):
                (server.chunks if seed % 2 else server.ask)(question(image(picture(seed)), max_tokens=2))
            assert len(made) == 30 * 7
            wait_until(lambda: not any(unit() for unit in made), 10)
        finally:
            gc.enable()


def test_a_step_that_never_returns_fails_those_who_wait_and_those_who_come(server, monkeypatch):
    loop = server.service.llm._loop
    with ThreadPoolExecutor(3) as pool, latched(server.core, "_execute") as held:
        replies = [pool.submit(server.post, CHAT, json=question())]
        wait_until(lambda: held)
        replies += [
            pool.submit(server.post, CHAT, json=question(image(), stream=each)) for each in (True, False)
        ]
        wait_until(lambda: server.holdings()[0] == 3)
        queued = loop.call(list)
        assert server.get("/health").status_code == server.head("/health").status_code == 200
        monkeypatch.setattr(watchdog, "STALL_SECONDS", 0)
        for reply in [*(each.result() for each in replies), server.post(CHAT, json=question())]:
            assert "in one step" in refusal(reply, 500)["message"]
        assert all("in one step" in str(call.exception()) for call in (queued, loop.call(list)))
        assert "in one step" in refusal(server.get("/health"), 503)["message"]
        monkeypatch.undo()
    server.wait_until_idle()
    wait_until(lambda: server.get("/health").status_code == 200)
    server.ask(question())


def test_health_follows_the_engines_failures(server):
    with mock.patch.object(server.core, "_execute", side_effect=MemoryError):
        for _ in range(3):
            assert "out of memory" in refusal(server.post(CHAT, json=question()), 503)["message"]
        assert "steps failed" in refusal(server.get("/health"), 503)["message"]
    server.ask(question())
    wait_until(lambda: server.get("/health").status_code == 200)
