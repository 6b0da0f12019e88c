import asyncio
import gc
import threading
import weakref
from contextlib import closing
from unittest import mock

import pytest

from foveal import LLM, AsyncLLM, EngineError, MediaError, RequestError
from foveal.engine.aio import engine_loop, memory_budget, watchdog
from tests.support.drafts import OFF
from tests.support.engines import bits, greedy, noise, user
from tests.support.server import holdings, latched, media_host, wait_until

ENDLESS = greedy(900, n=2)


@pytest.fixture(scope="module")
def _shared(tiny_smolvlm):
    llm = AsyncLLM(tiny_smolvlm, allowed_media_domains=["127.0.0.1"])
    yield llm
    llm.close()


@pytest.fixture
def llm(_shared):
    """Each test drives it from a new event loop, and must leave nothing behind."""
    yield _shared
    wait_until(lambda: not any(holdings(_shared)))
    assert not _shared._tickets


async def all_of(stream):
    return [output async for output in stream]


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def test_streams_grow_into_the_blocking_engines_answers(llm, tiny_smolvlm):
    conversations = [user(noise(seed=seed), "What?") for seed in range(memory_budget.MAX_DECODED_AHEAD + 4)]

    async def run():
        return await asyncio.gather(*(all_of(llm.chat(turns, greedy(30))) for turns in conversations))

    with LLM(tiny_smolvlm) as blocking:
        expected = blocking.chat(conversations, greedy(30), use_tqdm=False)
    for (*earlier, last), whole in zip(asyncio.run(run()), expected, strict=True):
        assert bits(last) == bits(whole)
        assert last.finished
        for output in earlier:
            ids = output.outputs[0].token_ids
            assert (output.finished, ids) == (False, last.outputs[0].token_ids[: len(ids)])


def test_the_loop_is_woken_once_a_step(tiny_smolvlm, monkeypatch):
    monkeypatch.setattr(engine_loop, "_SECONDS_PER_UPDATE", 0)
    llm = AsyncLLM(tiny_smolvlm, speculative_config=OFF)  # An accepted draft would save a step.
    core = llm._engine._core

    async def run():
        loop, wakes = asyncio.get_running_loop(), []
        wake = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *a, **k: (
            wakes.append(threading.current_thread().name),
            wake(*a, **k),
        )
        await asyncio.gather(*(all_of(llm.generate(f"Prompt {i}", greedy(50))) for i in range(8)))
        return wakes.count("foveal-engine")

    with closing(llm), mock.patch.object(core, "step", wraps=core.step) as step:
        assert 50 <= asyncio.run(run()) <= step.call_count < 8 * 50


def test_abort_ends_the_stream_with_its_reason(llm):
    async def run():
        stream = llm.generate("Hello", ENDLESS, "mine")
        await anext(stream)
        await llm.abort("mine")
        await llm.abort("unknown")
        return await all_of(stream)

    (last,) = asyncio.run(run())
    assert [answer.finish_reason for answer in last.outputs] == ["abort"] * 2


def test_abort_cuts_a_download(llm):
    async def run(host):
        part = {"type": "image_url", "image_url": f"{host.url}/slow"}
        reading = asyncio.create_task(all_of(llm.chat(user(part), ENDLESS, "mine")))
        await until(lambda: host.stalled)
        await llm.abort("mine")
        return await reading

    with media_host() as host:
        (last,) = asyncio.run(run(host))
        assert wait_until(lambda: host.hung_up)
    assert [(answer.finish_reason, answer.text) for answer in last.outputs] == [("abort", "")] * 2


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_a_reader_that_leaves_aborts_its_request(llm, how):
    core = llm._engine._core

    async def run():
        stream = llm.chat(user(noise()), ENDLESS)
        await anext(stream)
        (request,) = {request for request, _ in list(core._owners.values())}
        if how == "cancel":
            reading = asyncio.create_task(all_of(stream))
            await asyncio.sleep(0)
            reading.cancel()
        elif how == "close":
            await stream.aclose()
        del stream
        await until(lambda: request.finished)
        return [completion.finish_reason for completion in request.detokenizers]

    assert asyncio.run(run()) == ["abort"] * 2


def test_an_id_is_taken_only_while_its_request_runs(llm):
    async def run():
        stream = llm.generate("Hello", ENDLESS, "mine")
        await anext(stream)
        with pytest.raises(RequestError, match="still running"):
            await anext(llm.generate("Hello", greedy(), "mine"))
        await stream.aclose()
        return await all_of(llm.generate("Hello", greedy(), "mine"))

    assert asyncio.run(run())[-1].outputs[0].finish_reason == "length"


def test_a_bad_request_raises_in_its_own_stream(llm):
    async def run():
        streams = llm.chat(user({"type": "image", "image": b"junk"})), llm.chat(user("Hi"))
        return await asyncio.gather(*map(all_of, streams), return_exceptions=True)

    bad, good = asyncio.run(run())
    assert isinstance(bad, MediaError)
    assert good[-1].finished


def test_the_caches_can_be_reset(llm):
    async def seen():
        last = (await all_of(llm.chat(user(noise(seed=99)), greedy(1))))[-1]
        return last.num_cached_tokens > 0, last.media[0].num_cached_units > 0

    async def run():
        states = [await seen(), await seen()]
        await llm.reset_prefix_cache()
        states.append(await seen())
        await llm.reset_prefix_cache()
        await llm.reset_mm_cache()
        return [*states, await seen()]

    assert asyncio.run(run()) == [(False, False), (True, True), (False, True), (False, False)]


def test_closing_fails_requests_at_every_stage(tiny_smolvlm):
    async def run(host):
        llm = AsyncLLM(tiny_smolvlm, allowed_media_domains=["127.0.0.1"])
        parts = [noise(seed=seed) for seed in range(memory_budget.MAX_DECODED_AHEAD + 2)]
        parts.append({"type": "image_url", "image_url": f"{host.url}/slow"})
        with latched(llm._engine._core, "_execute") as held:
            readers = [asyncio.create_task(all_of(llm.chat(user(part), ENDLESS))) for part in parts]
            await until(lambda: held and host.stalled and len(llm.admission.budget._waiting) == 2)
            closing = asyncio.create_task(llm.__aexit__())
            await until(lambda: host.hung_up)
        await closing
        return await asyncio.gather(*readers, all_of(llm.generate("Late")), return_exceptions=True)

    with media_host() as host:
        assert {type(result) for result in asyncio.run(run(host))} == {EngineError}


@pytest.mark.parametrize("how", ["close", "collect"])
def test_the_weights_and_the_thread_are_released(tiny_smolvlm, how):
    llm = AsyncLLM(tiny_smolvlm)
    asyncio.run(all_of(llm.chat(user(noise()), greedy())))
    core, thread = weakref.ref(llm._engine._core), llm._loop._thread
    if how == "close":
        llm.close()
    else:
        del llm
    wait_until(lambda: gc.collect() >= 0 and core() is None)
    assert not thread.is_alive()


def test_an_answer_that_has_ended_can_be_read_after_closing(tiny_smolvlm):
    async def run():
        async with AsyncLLM(tiny_smolvlm) as llm:
            stream = llm.chat(user("What?"), greedy(200))
            first = await anext(stream)
            await until(lambda: all(ticket.is_answered for ticket in llm._tickets.values()))
        return [first, *await all_of(stream)][-1]

    assert len(asyncio.run(run()).outputs[0].token_ids) == 200


def test_closing_does_not_wait_for_a_step_that_never_returns(tiny_llama, monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.01)
    llm = AsyncLLM(tiny_llama)

    async def run():
        reading = asyncio.create_task(all_of(llm.generate("Hello")))
        await until(lambda: held)
        monkeypatch.setattr(watchdog, "STALL_SECONDS", 0)
        with pytest.raises(EngineError, match="in one step"):
            await reading

    with latched(llm._engine._core, "_execute") as held:
        asyncio.run(run())
        llm.close()
        assert llm._loop._thread.is_alive()
    wait_until(lambda: not (llm._loop._thread.is_alive() or llm._loop._watchdog.thread.is_alive()))


def test_an_urgent_request_is_answered_before_one_that_had_the_only_slot(tiny_llama):
    async def run():
        async with AsyncLLM(tiny_llama, max_num_seqs=1) as llm:
            with latched(llm._engine._core, "_execute") as held:
                first = asyncio.create_task(all_of(llm.generate("Hello", greedy(20))))
                await until(lambda: held)
                urgent = asyncio.create_task(all_of(llm.chat(user("Hi"), greedy(), priority=-1)))
                await until(lambda: llm._loop._calls)
            return (await first)[-1].metrics, (await urgent)[-1].metrics

    first, urgent = asyncio.run(run())
    assert (urgent.finished_time < first.finished_time, first.num_preemptions) == (True, 1)
