"""A small request beside large ones, through every stage of the server."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from foveal.engine.engine import Engine
from foveal.media.video.file import VideoFile
from tests.server.client import CHAT, image, picture, question, video
from tests.support.media_fixtures import counter_clip
from tests.support.server import latched, wait_until

ENDLESS = {"max_tokens": 900, "ignore_eos": True}
LARGE = {
    "answers": lambda: (question(n=64, **ENDLESS), CHAT),
    "prompts": lambda: ({"prompt": [f"Prompt {i}" for i in range(512)], **ENDLESS}, "/v1/completions"),
    "images": lambda: (
        {
            "text": ["<image>"] * 100,
            "image_data": [picture(seed, 32, 32) for seed in range(100)],
            "sampling_params": {"max_new_tokens": 800, "ignore_eos": True},
        },
        "/generate",
    ),
}


@contextmanager
def steps_of_short_answers(server):
    """Yields a list that gains an entry for each step that a one-token request spends in the engine."""
    added, steps, add, step = [], [], Engine.add, Engine.step

    def noted_add(engine, request):
        add(engine, request)
        added.extend([request] * (request.params.max_tokens == 1))

    def noted_step(engine, **options):
        steps.extend(each for each in added if not each.finished)
        return step(engine, **options)

    with mock.patch.object(Engine, "add", noted_add), mock.patch.object(Engine, "step", noted_step):
        yield steps


@pytest.mark.parametrize("large", LARGE)
def test_a_one_token_chat_beside_a_large_request_takes_a_few_steps(server, large):
    server.forget()
    scheduler = server.core.scheduler
    with server.connection(*LARGE[large]()), steps_of_short_answers(server) as steps:
        wait_until(lambda: len(scheduler.running) == 64)
        server.ask(question(max_tokens=1))
        assert 1 <= len(steps) <= 2
        steps.clear()
        server.ask(question(image(picture(1000)), max_tokens=1))
        assert 1 <= len(steps) <= 6
        assert len(scheduler.running) >= 63
    server.wait_until_idle()


@pytest.mark.parametrize("stage", ["__init__", "_decode"], ids=["scanned", "decoded"])
def test_a_chat_does_not_wait_for_videos(server, stage):
    server.forget()
    admission = server.service.llm.admission
    with ExitStack() as stack:
        held = stack.enter_context(latched(VideoFile, stage))
        for frames in range(8):  # no pool has more threads
            stack.enter_context(server.connection(question(video(counter_clip(2 + frames)))))
        wait_until(lambda: len(held) >= 2 and sum(ticket.is_large for ticket in list(admission.tickets)) == 8)
        for body in (question(), question(image())):
            server.ask(body)
        assert server.metric("num_requests_waiting") == 8
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_steps_are_kept_short_only_for_a_stream(server, stream):
    steps, execute, ids = [], server.core._execute, [7 + stream] * 200
    with (
        server.connection(question(stream=stream, logprobs=True, n=48, **ENDLESS)),
        mock.patch.object(server.core, "_pacer", mock.Mock(prompt_tokens=16)),
        mock.patch.object(server.core, "_execute", lambda step: (steps.append(step), execute(step))[1]),
    ):
        wait_until(lambda: any(each.is_decoding for each in list(server.core.scheduler.running.values())))
        server.ask({"prompt": ids, "max_tokens": 1}, "/v1/completions")
    server.wait_until_idle()
    sizes = {
        (len(c.token_ids), step.encode_seconds)
        for step in steps
        for c in step.chunks
        if c.token_ids[:2] == ids[:2]
    }
    assert max(sizes) == ((16, 0.1) if stream else (200, 1.0))
