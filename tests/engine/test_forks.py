"""A child that is forked after its parent has answered either works, or says what to do."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from foveal import LLM, AsyncLLM, EngineError
from foveal.engine import forks
from tests.support.engines import greedy
from tests.support.media_fixtures import card, image_bytes
from tests.support.server import latched, media_host, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _two_threads():
    """With one, OpenMP has no helpers to miss."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def in_a_fork(work):
    """Its result, or the message of its EngineError. The limit only ends a test that would hang."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send(work())
        except EngineError as error:
            theirs.send(str(error))

    (child := context.Process(target=run)).start()
    theirs.close()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def ask(llm, content="Hi"):
    return llm.chat([{"role": "user", "content": content}], greedy(3))[0].outputs[0].token_ids


def ask_async(llm, content="Hi"):
    async def last():
        return [output async for output in llm.chat([{"role": "user", "content": content}], greedy(3))][-1]

    return asyncio.run(last()).outputs[0].token_ids


def test_an_inherited_llm_and_new_engines_give_the_parents_answer(tiny_smolvlm):
    local = {"allowed_media_domains": ["127.0.0.1"]}
    with LLM(tiny_smolvlm, **local) as llm, media_host({"/card": image_bytes(card())}) as host:
        content = [{"type": "image", "image": f"{host.url}/card"}]
        expected = ask(llm, content)

        def answers():
            llm.reset_prefix_cache()
            llm.reset_mm_cache()
            own = (
                ask(LLM(tiny_smolvlm, **local), content),
                ask_async(AsyncLLM(tiny_smolvlm, **local), content),
            )
            return [ask(llm, content), *own], torch.get_num_threads()

        assert in_a_fork(answers) == ([expected] * 3, torch.get_num_threads())
        assert ask(llm, content) == expected


def test_a_child_has_one_thread_where_openmp_cannot_end_its_own(tiny_llama, monkeypatch):
    monkeypatch.setattr(forks, "_pause_openmp", None)
    monkeypatch.setattr(forks.sys, "platform", "linux")
    with LLM(tiny_llama) as llm:
        expected = ask(llm)
        assert in_a_fork(lambda: (ask(llm), torch.get_num_threads())) == (expected, 1)


def test_an_inherited_async_llm_names_spawn(tiny_llama):
    llm = AsyncLLM(tiny_llama)
    expected = ask_async(llm)
    assert "spawn" in in_a_fork(lambda: ask_async(llm))
    assert "spawn" in in_a_fork(lambda: asyncio.run(llm.reset_prefix_cache()))
    assert in_a_fork(lambda: llm.close() or ask_async(AsyncLLM(tiny_llama))) == expected == ask_async(llm)
    llm.close()


def test_an_llm_that_another_thread_was_using_names_spawn(tiny_llama):
    with LLM(tiny_llama) as llm, ThreadPoolExecutor(1) as pool:
        with latched(llm._engine, "step") as held:
            running = pool.submit(ask, llm)
            wait_until(lambda: held)
            assert "spawn" in in_a_fork(lambda: llm.close() or ask(llm))
        assert running.result() == ask(llm)


@pytest.mark.slow
def test_an_inherited_llm_with_ranks_names_spawn(tiny_llama):
    with LLM(tiny_llama, tensor_parallel_size=2) as llm:
        expected = ask(llm)
        assert "spawn" in in_a_fork(lambda: ask(llm))
        assert ask(llm) == expected
