"""Ctrl-C gives one line at every stage, and leaves nothing behind."""

import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from tests.server.client import question
from tests.server.command import command_serving, notices
from tests.support.batch import lines_in, records, save_requests
from tests.support.engines import noise
from tests.support.processes import (
    INTERRUPTED,
    before_call,
    finished,
    press_ctrl_c,
    press_ctrl_c_in_a_finaliser,
    press_ctrl_c_in_the_scheduler,
    press_ctrl_c_under_code_that_fails,
)
from tests.support.server import wait_until

LINE = "foveal: interrupted."
LOADING, ENCODING = "foveal.loader.tensors.OpenFiles.mapped", "foveal.worker.encoder.Encoder._compute"
GENERATING = "foveal.worker.model_runner.ModelRunner._decode"
ENDLESS = question(max_tokens=900, n=128)

DURING_AN_IMPORT = """
import signal, sys

def press_ctrl_c(event, details):
    if event == "import" and details[0] == module:
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException:  # as an extension module may
            pass

module = sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(press_ctrl_c)
from foveal.cli.main import main
main()
"""


def at(target, number, press=press_ctrl_c):
    return partial(before_call, target, number, press)


@pytest.mark.parametrize("module", ["click", "numpy", "torch"])
def test_during_the_imports(tiny_llama, module):
    command = [sys.executable, "-c", DURING_AN_IMPORT, module, "ask", "Hi", "-m", tiny_llama]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (INTERRUPTED, LINE + "\n")


@pytest.mark.parametrize(
    "press",
    [
        at(LOADING, 5),
        at(ENCODING, 1),
        at(GENERATING, 3),
        at(LOADING, 5, press_ctrl_c_in_a_finaliser),
        at(LOADING, 5, press_ctrl_c_under_code_that_fails),
    ],
    ids=["loading", "encoding", "generating", "in a finaliser", "under code that fails"],
)
def test_while_ask_works(tiny_smolvlm, tmp_path, press):
    noise().save(photo := tmp_path / "photo.png")
    status, out, lines = finished("ask", photo, "What?", "-m", tiny_smolvlm, first=press)
    assert (status, lines, out[-1:] in ("", "\n")) == (INTERRUPTED, [LINE], True)


def test_a_chat_forgets_the_turn_and_goes_on_but_ends_at_its_prompt(tiny_llama):
    chat = partial(finished, "chat", "-m", tiny_llama, "--max-tokens", 20)
    status, alone, lines = chat(typed="Two\n", first=at("builtins.input", 2))
    assert (status, lines[-1]) == (INTERRUPTED, LINE)
    for press in (at(GENERATING, 3), press_ctrl_c_in_the_scheduler):
        status, out, lines = chat(typed="One\nTwo\n", first=press)
        assert (status, lines[0], out.endswith(alone)) == (
            0,
            "foveal: stopped; that turn is forgotten.",
            True,
        )


def test_a_batch_job_says_that_it_resumes_and_does(tiny_llama, tmp_path):
    source, output = save_requests(tmp_path / "in.jsonl", 60), tmp_path / "out.jsonl"
    job = partial(finished, "run-batch", "-i", source, "-o", output, "-m", tiny_llama, "--max-num-seqs", 2)
    stopped = INTERRUPTED, "", [f"{LINE} The same command resumes the job."]
    assert job(first=at(LOADING, 5)) == stopped
    assert list(tmp_path.iterdir()) == [source]
    assert job(first=at("foveal.batch.journal.Journal.append", 4)) == stopped
    assert lines_in(output) == 3
    assert job()[0] == 0
    assert [record["custom_id"] for record in records(output)] == [f"r{index}" for index in range(60)]


def test_while_a_server_loads(tiny_llama):
    status, _, lines = finished("serve", tiny_llama, "--port", 0, first=at(LOADING, 5))
    assert (status, [line.split()[1] for line in lines]) == (
        INTERRUPTED,
        ["Loading", "Reading", "interrupted."],
    )


def test_an_idle_server_stops_and_frees_its_port(tiny_llama):
    with command_serving(tiny_llama) as (server, client):
        client.ask(question())  # its connection stays open
        server.send(signal.SIGINT)
        assert (server.wait(), notices(server)) == (0, ["foveal: Stopping."])
        socket.create_server(("127.0.0.1", client.base_url.port)).close()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_second_signal_drops_the_requests_that_the_first_waits_for(tiny_llama, number):
    with (
        command_serving(tiny_llama) as (server, client),
        client.connection(question(), withheld=10),
        ThreadPoolExecutor(1) as pool,
    ):
        reply = pool.submit(client.ask, ENDLESS)
        wait_until(lambda: client.metric("num_requests_running"))
        server.send(number)
        wait_until(lambda: notices(server))
        server.send(number)
        assert server.wait() == 0
        assert isinstance(reply.exception(), httpx.TransportError)
        [line] = notices(server)
        assert re.fullmatch(r"foveal: Stopping after .* \(\d\)\. A second signal drops them\.", line)
