"""A hub that fails. Every address here is a port of the test's own."""

import re
import shutil
import signal
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.hub import MODEL, check_that_the_client_is_not_imported, hub_environment, mock_hub
from tests.support.processes import INTERRUPTED, finished, started

CUT_OFF = "foveal: the answer was cut off by --max-tokens."


@contextmanager
def asking(url, home, *flags, **variables):
    with started(
        *("ask", "Hi", "--max-tokens", 4, "-m", MODEL, *flags),
        environment=hub_environment(url, home) | variables,
        first=check_that_the_client_is_not_imported,
    ) as command:
        yield command


def ask(*arguments, **variables):
    with asking(*arguments, **variables) as command:
        return command.wait(), command.out, [line for line in command.lines if line != CUT_OFF]


@pytest.fixture
def hub(tiny_llama):
    with mock_hub(tiny_llama) as hub:
        yield hub


@pytest.fixture
def dead_url():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{deaf.getsockname()[1]}"


@pytest.fixture(scope="module")
def _first_use(tiny_llama, tmp_path_factory):
    with mock_hub(tiny_llama) as hub:
        status, answer, lines = ask(hub.url, home := tmp_path_factory.mktemp("home"))
    assert (status, bool(answer.strip()), lines) == (0, True, [])
    return home, answer


@pytest.fixture
def cached(_first_use, tmp_path):
    """A home whose cache has the model, and the model's answer."""
    return shutil.copytree(_first_use[0], tmp_path / "home", symlinks=True), _first_use[1]


def download(url, home):
    environment = hub_environment(url, home)
    return finished("download", MODEL, environment=environment, first=check_that_the_client_is_not_imported)


def test_a_cached_copy_costs_no_request_until_a_download_updates_it(hub, cached):
    home, answer = cached
    hub.commit, hub.files["config.json"] = "b" * 40, b"{"
    assert ask(hub.url, home) == (0, answer, [])
    assert hub.requests == []
    status, _, [line] = download(hub.url, home)
    assert status == 1
    assert f"{hub.commit}/config.json is not valid JSON" in line


def test_a_copy_that_lacks_some_settings_is_completed(hub, cached):
    home, answer = cached
    [settings] = home.glob("hub/*/snapshots/*/generation_config.json")
    settings.unlink()
    assert ask(hub.url, home) == (0, answer, [])
    assert settings.is_file()


@pytest.mark.parametrize(
    ("fault", "cause"), [("refused", "Connection refused"), ("silent", "timed out"), ("down", "answered 503")]
)
def test_the_cached_copy_stands_in_for_a_hub_that_fails(hub, dead_url, cached, fault, cause):
    home, answer = cached
    shutil.rmtree(home / "assets")  # as if another program had cached it
    hub.status, hub.stalls_at = 503, "anything" if fault == "silent" else None
    status, out, [line] = ask(dead_url if fault == "refused" else hub.url, home, HF_HUB_ETAG_TIMEOUT="1")
    assert (status, out) == (0, answer)
    assert line.startswith(f"foveal: The cached copy of {MODEL} is used: ")
    assert cause in line


def test_a_new_commit_that_cannot_be_fetched_leaves_the_cached_one_in_reach(hub, cached):
    home, answer = cached
    old, hub.commit = hub.commit, "b" * 40
    hub.lost = "tokenizer.json"
    _, _, [line] = download(hub.url, home)
    assert f"The cached copy of {MODEL} is used: " in line
    assert ask(hub.url, home) == (0, answer, [])
    hub.lost = "model.safetensors"
    status, _, [line] = download(hub.url, home)
    assert status == 1
    assert re.search(f"did not give model.safetensors .* --revision {old}", line)


def test_one_file_wins_over_an_index_that_was_left_on_the_hub(hub, cached, tmp_path):
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"all": "model-1-of-1.safetensors"}}'
    assert ask(hub.url, tmp_path / "empty") == (0, cached[1], [])


def test_without_a_cached_copy_the_line_says_why(hub, dead_url, tmp_path):
    for url, flags, cause in [
        (dead_url, (), f"the connection to {dead_url} failed"),
        (hub.url, ("-m", "owls/tinny"), "has no such model"),
        (hub.url, ("--revision", "v9"), "its revision 'v9': it has no such revision"),
    ]:
        status, out, [line] = ask(url, tmp_path, *flags)
        assert (status, out, "is no folder" in line, cause in line) == (1, "", True, True), line


def test_ctrl_c_ends_a_download_and_leaves_no_part_of_the_weights(hub, dead_url, tmp_path):
    for hub.stalls_at in ("tokenizer.json", "model.safetensors"):
        hub.stalled.clear()
        with asking(hub.url, tmp_path) as command:
            assert hub.stalled.wait(60)
            before = set(tmp_path.rglob("*.incomplete"))
            command.send(signal.SIGINT)
            assert (command.wait(), command.lines) == (INTERRUPTED, ["foveal: interrupted."])
    assert len(set(tmp_path.rglob("*.incomplete"))) == len(before) - 1
    status, _, [line] = ask(dead_url, tmp_path)
    assert (status, f"lacks model.safetensors: the connection to {dead_url} failed" in line) == (1, True)


def test_a_download_is_all_that_offline_use_needs(hub, tmp_path):
    status, folder, _ = download(hub.url, tmp_path)
    assert (status, Path(folder.strip(), "model.safetensors").is_file()) == (0, True)
    hub.requests.clear()
    status, answer, lines = ask(hub.url, tmp_path, HF_HUB_OFFLINE="1")
    assert (status, bool(answer.strip()), lines, hub.requests) == (0, True, [], [])


def test_a_model_that_would_not_load_is_not_downloaded(hub, tmp_path):
    hub.files["config.json"] = hub.files["config.json"].replace(b"LlamaFor", b"OwlFor")
    status, _, [line] = download(hub.url, tmp_path)
    assert (status, "OwlForCausalLM, which is not supported" in line) == (1, True)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
