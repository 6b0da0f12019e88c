"""A request that was left before the model saw it is answered, when sent again, as if it were new."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.client import data_url, image, question
from tests.support.media_fixtures import image_bytes, noise
from tests.support.server import latched, media_host, wait_until

PNG = image_bytes(noise(96, 64))
BODY = question(image(data_url(PNG)), logprobs=True)


@pytest.fixture
def cold(server):
    choices = server.ask(BODY)["choices"]
    server.forget()
    return choices


def test_after_leaving_the_upload(server, cold):
    with server.connection(BODY, withheld=10):
        wait_until(lambda: server.metric("request_memory_bytes"))
    server.wait_until_idle()
    assert server.ask(BODY)["choices"] == cold


def test_after_leaving_the_download(server, cold):
    with media_host() as host:
        body = question(image(f"{host.url}/photo"), logprobs=True)
        with server.connection(body):
            wait_until(lambda: host.stalled)
        server.wait_until_idle()
        host.files["/photo"] = PNG
        assert server.ask(body)["choices"] == cold


def test_after_leaving_the_queue(server, cold):
    tickets = server.service.llm.admission.tickets
    with ThreadPoolExecutor(1) as pool:
        with latched(server.core, "_execute") as held:
            ahead = pool.submit(server.text, question())
            wait_until(lambda: held)
            with server.connection(BODY):
                wait_until(lambda: sum(not ticket.is_waiting for ticket in list(tickets)) == 2)
            wait_until(lambda: len(tickets) == 1)
        assert ahead.result() == server.text(question())
    server.wait_until_idle()
    resent = server.ask(BODY)
    assert (resent["choices"], resent["media"][0]["num_cached_units"]) == (cold, 0)
