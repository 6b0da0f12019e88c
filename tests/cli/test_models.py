import json
import re
from pathlib import Path

import pytest
from huggingface_hub import constants

from foveal.cli.models import CHOICES
from foveal.worker import memory

SMALL, MEDIUM, *_ = (choice.name for choice in CHOICES)
INDEX = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})


def cache_model(cache, name, files):
    (folder := cache / f"models--{name.replace('/', '--')}" / "snapshots" / ("0" * 40)).mkdir(parents=True)
    for file, text in files.items():
        (folder / file).write_text(text)


def test_models_says_what_fits_and_what_is_downloaded(foveal, tmp_path, monkeypatch):
    def rows():
        status, out, _ = foveal("models")
        assert status == 0
        return [re.split("  +", line) for line in out.splitlines()]

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache := tmp_path / "hub"))
    monkeypatch.setattr(memory, "available_bytes", lambda _: 1.9e9)
    assert rows()[1] == ["Chat, fastest", SMALL, "1.5 GB", "real weights", "yes", "no"]
    half = {"model.safetensors.index.json": INDEX, "1.safetensors": ""}
    cache_model(cache, SMALL, {"model.safetensors": ""})
    cache_model(cache, MEDIUM, half)
    cache_model(cache, "some/shards", {**half, "2.safetensors": ""})
    cache_model(cache, "some/gguf", {"model-Q8_0.gguf": ""})
    cache_model(cache, "some/settings", {"config.json": "{}"})
    table = rows()
    assert (table[1][-2:], table[2][-2:]) == (["yes", "yes"], ["no", "no"])
    assert [row[0] for row in table[-3:]] == ["Also downloaded", "some/gguf", "some/shards"]


def test_the_manual_has_the_same_table():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert "\n".join(f"| {' | '.join(choice.cells())} |" for choice in CHOICES) + "\n\n" in manual


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("list", "foveal models"),
        ("pull llava", "foveal download"),
        ("rm --help", "hf cache rm"),
        ("run llava Hi", "foveal chat"),
    ],
)
def test_ollamas_commands_point_to_ours(foveal, line, remedy):
    status, out, err = foveal(*line.split())
    assert (status, out, remedy in err) == (2, "", True)
    assert f"  {line.split()[0]} " not in foveal("--help")[1]
