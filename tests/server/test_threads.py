"""The threads that a request passes through."""

import threading
from contextlib import ExitStack
from itertools import groupby
from unittest import mock

import pytest

from foveal.engine.aio import engine_loop
from foveal.engine.aio.output_collector import OutputCollector
from foveal.engine.engine import Engine
from foveal.media import downloads
from foveal.server.protocol.requests import Body
from foveal.server.routes import chat
from tests.server.client import image, picture, question
from tests.support.media_fixtures import card, image_bytes
from tests.support.server import media_host

STAGES = [(Body, "parse"), (downloads, "fetch"), (OutputCollector, "put"), (chat, "event")]
STAGES += [(Engine, name) for name in ("read", "plan", "preprocess", "add")]


def noting(owner, name, note):
    original = vars(owner)[name]
    function = getattr(original, "__func__", original)

    def noted(*arguments, **options):
        note(name)
        return function(*arguments, **options)

    return mock.patch.object(owner, name, noted if function is original else classmethod(noted))


@pytest.mark.parametrize("source", ["inline", "url"])
def test_a_streamed_image_changes_threads_four_times_before_its_first_token(server, source):
    stages, answered, loop_was_needed = [], threading.Event(), []

    def note(name):
        stages.append((name, threading.current_thread().name.partition("_")[0]))
        if name == "plan":  # a return to the event loop before the first token would now wait for ever
            (ticket,) = server.service.llm.admission.tickets
            ticket.loop.call_soon_threadsafe(lambda: loop_was_needed.append(not answered.wait(20)))

    def deliver(updates, deliver=engine_loop.deliver):
        deliver(updates)
        if updates:
            answered.set()

    with media_host({"/card": image_bytes(card())}) as host, ExitStack() as stack:
        for owner, name in STAGES:
            stack.enter_context(noting(owner, name, note))
        stack.enter_context(mock.patch.object(engine_loop, "deliver", deliver))
        url = picture() if source == "inline" else f"{host.url}/card"
        server.chunks(question(image(url), logprobs=True))

    names = [name for name, _ in stages]
    first_token = names.index("event") + 1
    fetched = ["fetch"] if source == "url" else []
    assert list(dict.fromkeys(names[:first_token])) == [
        "parse",
        "read",
        *fetched,
        "plan",
        "preprocess",
        "add",
        "put",
        "event",
    ]
    loop = stages[0][1]
    threads = [thread for thread, _ in groupby(thread for _, thread in stages[:first_token])]
    assert (threads, loop_was_needed) == (
        [loop, "foveal-plan", "foveal-preprocess", "foveal-engine", loop],
        [False],
    )


def test_a_body_of_many_values_is_not_read_on_the_event_loop(server):
    stages = []

    def note(name):
        stages.append(threading.current_thread().name.partition("_")[0])

    with noting(Body, "parse", note), noting(Engine, "read", note):
        server.ask(question(metadata={"many": [0] * 5000}))
    assert stages == ["foveal-plan"] * 2
