"""URLs are fetched once each, after a prompt is read and before it is planned."""

import asyncio
from unittest import mock

import pytest

from foveal import LLM, MediaError, RequestError
from foveal.errors import Place
from foveal.media import downloads
from tests.support.engines import bits, greedy, noise, user
from tests.support.media_fixtures import image_bytes
from tests.support.server import media_host

FILES = {f"/{seed}": image_bytes(noise(seed=seed)) for seed in range(2)}
FORBIDDEN = "http://10.0.0.1/photo"  # refused by its name, with no connection


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    return LLM(tiny_smolvlm, allowed_media_domains=["127.0.0.1"], limit_mm_per_prompt={"image": 2})


@pytest.fixture
def host():
    with (
        media_host(FILES) as host,
        mock.patch.object(downloads, "fetch", wraps=downloads.fetch) as host.fetch,
    ):
        yield host


def test_images_and_frames_give_what_their_bytes_give(llm, host):
    def ask(sources):
        conversations = [user({"image": sources[0]}), user({"video": sources}, {"image": sources[1]})]
        return list(map(bits, llm.chat(conversations, greedy())))

    assert ask([host.url + name for name in FILES]) == ask(list(FILES.values()))
    assert host.fetch.call_count == 2


def test_a_thread_that_runs_an_event_loop_can_fetch(llm, host):
    async def as_in_a_notebook():
        return llm.chat(user({"image": f"{host.url}/0"}), greedy())

    assert bits(asyncio.run(as_in_a_notebook())[0]) == bits(
        llm.chat(user({"image": FILES["/0"]}), greedy())[0]
    )


def test_nothing_is_fetched_for_a_call_that_is_refused_by_its_shape(llm, host):
    part = {"image": f"{host.url}/0"}
    for conversations, params in (
        ([user(part), user(part, part, part)], greedy()),
        (user(part), greedy(stop_token_ids=[2**30])),
    ):
        with pytest.raises(RequestError):
            llm.chat(conversations, params)
    assert host.fetch.call_count == 0


def test_a_failed_download_is_named_by_its_path(llm, host):
    with pytest.raises(MediaError, match=r"^prompts\[1\]: video 1: frame 2: ") as refusal:
        llm.chat([user("Hi"), user({"video": [f"{host.url}/0", FORBIDDEN]})], greedy())
    assert refusal.value.path == (Place("prompts", 1), Place("video", 0), Place("frame", 1))
