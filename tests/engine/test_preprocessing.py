"""A blocking caller's images are decoded side by side."""

import threading
from unittest import mock

import pytest

from foveal import LLM, MediaError
from foveal.engine.engine import Engine
from tests.support.engines import bits, greedy, noise, user
from tests.support.media_fixtures import image_bytes
from tests.support.threads import threads


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    with LLM(tiny_smolvlm, enable_prefix_caching=False, mm_processor_cache_gb=0) as llm:
        yield llm


def test_two_images_are_decoded_at_once_and_answered_in_order(llm):
    chats = [user(noise(seed=seed), "What?") for seed in range(4)]
    expected = [bits(llm.chat(chat, greedy())[0]) for chat in chats]
    both, preprocess = threading.Barrier(2, timeout=30), Engine.preprocess

    def with_another(engine, request):
        both.wait()
        preprocess(engine, request)

    with threads(2), mock.patch.object(Engine, "preprocess", with_another):
        assert [bits(output) for output in llm.chat(chats, greedy())] == expected


def test_an_image_that_fails_on_another_thread_is_named(llm):
    whole = image_bytes(noise(200, 200))
    chats = [user({"type": "image", "image": data}, "What?") for data in (whole, whole[: len(whole) // 2])]
    with threads(2), pytest.raises(MediaError, match=r"\[1\].*cannot decode"):
        llm.chat(chats, greedy())
