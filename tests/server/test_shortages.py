"""A server that lacks memory or descriptors says so with 503, and does not blame the request."""

import errno
import resource
import socket
import sys
from contextlib import contextmanager
from unittest import mock

import av
import PIL.Image
import psutil
import pytest
import torch

from foveal.media import fetch
from foveal.media import image as image_module
from foveal.media.video import track
from foveal.server import exchange
from foveal.utils.shortages import shortage_behind
from foveal.worker import model_runner
from tests.server.client import CHAT, Client, data_url, image, question, refusal, served, video
from tests.support.decoders import in_this_process
from tests.support.media_fixtures import card, counter_clip, image_bytes
from tests.support.server import media_host, server_process


@contextmanager
def without_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def check_unavailable(reply, what):
    error = refusal(reply, 503)
    assert (f"run out of {what}" in error["message"], error["param"]) == (True, None)
    assert reply.headers["retry-after"] == "1"


def test_media_that_cannot_be_opened_for_lack_of_descriptors(tiny_smolvlm, tmp_path):
    card().save(photo := tmp_path / "card.png")
    access = {"allowed_local_media_path": tmp_path, "allowed_media_domains": ["127.0.0.1", "localhost"]}
    with served(tiny_smolvlm, **access) as server, media_host({"/card": photo.read_bytes()}) as host:
        for url in (photo.as_uri(), f"{host.url}/card", f"http://localhost:{host.server_port}/card"):
            server.ask(question(image(url)))  # which leaves a connection open
            with without_descriptors():
                reply = server.post(CHAT, json=question(image(url)))
            check_unavailable(reply, "file descriptors")
        refusal(server.post(CHAT, json=question(image((tmp_path / "too many open files").as_uri()))))
        refusal(server.post(CHAT, json=question(image(f"file:///{'out of memory' * 99}"))))


@pytest.mark.parametrize(
    "failure", [OSError(errno.EINVAL, "Invalid argument"), socket.gaierror(socket.EAI_NONAME, "Not known")]
)
def test_a_resolver_that_hides_its_lack_of_descriptors(failure):
    resolver = mock.patch.object(socket, "getaddrinfo", side_effect=failure)
    with resolver, pytest.raises(OSError, match="open files") as raised, without_descriptors():
        fetch._resolve("localhost")
    assert shortage_behind(raised.value) == "file descriptors"


def allocate_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("owner", "name", "failure"),
    [
        (exchange, "count_values", MemoryError),
        (image_module, "flatten", MemoryError),
        (image_module, "flatten", OSError("out of memory when reading image file")),
        (model_runner, "sample", allocate_too_much),
    ],
    ids=["parsing", "decoding", "in a codec", "in the model"],
)
def test_any_stage_that_lacks_memory(server, owner, name, failure):
    with mock.patch.object(owner, name, side_effect=failure):
        check_unavailable(server.post(CHAT, json=question(image())), "memory")
    server.ask(question(image()))


def test_a_pool_that_cannot_start_a_thread(server):
    pool = server.service.llm.admission.planning[False]
    with mock.patch.object(pool, "submit", side_effect=RuntimeError("can't start new thread")):
        check_unavailable(server.post(CHAT, json=question()), "threads")


def test_a_frame_that_lacks_memory_is_not_taken_for_a_damaged_one(server):
    failing = mock.Mock(sample_aspect_ratio=None)
    failing.decode.side_effect = av.error.MemoryError(12, "Cannot allocate memory")
    with in_this_process(), mock.patch.object(track, "_decoder_of", return_value=failing):
        check_unavailable(server.post(CHAT, json=question(video(counter_clip(4)))), "memory")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory differently")
def test_a_large_picture_under_a_limit_on_the_address_space(tiny_smolvlm):
    large = data_url(image_bytes(PIL.Image.new("RGB", (10_000, 10_000))))
    with server_process(tiny_smolvlm) as (process, url), Client(url) as client:
        client.ask(question(image()))
        limited = psutil.Process(process.pid)
        limited.rlimit(resource.RLIMIT_AS, (limited.memory_info().vms + 2**28,) * 2)
        check_unavailable(client.post(CHAT, json=question(image(large))), "memory")
        client.ask(question(image()))
