"""The programs in examples/, on a tiny model."""

import ast
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from foveal import run_batch
from foveal.engine import llm
from tests.support.engines import noise
from tests.support.media_fixtures import clip_bytes, pdf_bytes
from tests.support.server import serving


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(Path(__file__).parents[1] / "examples" / name, run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_a_pdf_is_transcribed_once(run, tiny_smolvlm, tmp_path):
    (tmp_path / "scan.pdf").write_bytes(pdf_bytes([noise(seed=1), noise(seed=2)]))
    arguments = tmp_path / "scan.pdf", tmp_path / "pages.jsonl", "--model", tiny_smolvlm
    pages = dict(line.split(" ", 1) for line in run("transcribe_pdf.py", *arguments))
    assert pages.keys() == {"scan.pdf#page=1", "scan.pdf#page=2"}
    assert all(ast.literal_eval(page).keys() == {"title", "first_paragraph"} for page in pages.values())
    assert run("transcribe_pdf.py", *arguments) == []


def test_overlapping_parts_of_a_clip_share_frames(run, tiny_smolvlm, tmp_path):
    frames = [np.asarray(noise(64, 48, seed)) for seed in range(40)]
    (tmp_path / "clip.mp4").write_bytes(clip_bytes(frames, fps=2))
    lines = run(
        "ask_clip.py", tmp_path / "clip.mp4", "What?", "4-8", "6-10", "--frames=2", "--model", tiny_smolvlm
    )
    reports = [line for line in lines if line.endswith("encoded:")]
    assert reports[1:] == ["4 to 7 s, 4 frames, 4 encoded:", "6 to 9 s, 4 frames, 2 encoded:"]


def test_an_agent_pays_only_for_what_changed_on_its_screen(run, tiny_smolvlm, tmp_path):
    screen = noise()
    screen.save(tmp_path / "1.png")
    screen.putpixel((16, 16), (0, 0, 0))
    screen.save(tmp_path / "2.png")
    with serving(tiny_smolvlm) as url:
        lines = run("screen_agent.py", "Go", tmp_path / "1.png", tmp_path / "2.png", "--url", f"{url}/v1")
    assert [line.rpartition("; ")[2] for line in lines] == ["7 tiles encoded", "2 tiles encoded"]


def test_a_search_ranks_the_pictures_of_an_index(run, tiny_siglip, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for seed, name in enumerate(["a.png", "b.JPG"]):
        noise(seed=seed).save(photos / name)
    (photos / "damaged.png").touch()
    assert len(list(run_batch(photos, tmp_path / "index.jsonl", model=tiny_siglip, embed=True))) == 3
    [line] = run("image_search.py", tmp_path / "index.jsonl", "a river")
    names, scores = zip(*(hit.split() for hit in line.removeprefix("a river: ").split(", ")), strict=True)
    assert sorted(names) == ["a.png", "b.JPG"]
    assert float(scores[0].strip("()")) >= float(scores[1].strip("()"))


def test_a_camera_raises_an_alert_and_clears_it(run, tiny_smolvlm, tmp_path):
    (tmp_path / "door.mp4").write_bytes(
        clip_bytes([np.asarray(noise(seed=seed)) for seed in range(8)], fps=1)
    )
    answers, present = iter([" No", " Yes", "yes", "no"]), llm.watch_output

    def scripted(window, output, answer):
        assert answer.strip().lower() in ("yes", "no")
        return present(window, output, next(answers))

    with mock.patch.object(llm, "watch_output", scripted):
        lines = run("camera_alert.py", tmp_path / "door.mp4", "Is it open?", "--model", tiny_smolvlm)
    assert lines == ["4 s: ALERT", "8 s: all clear"]
