import runpy
import sys
from pathlib import Path

import torch
from qwen_vl_utils import process_vision_info

from tests.support.engines import mean_kl, noise, recorded_logits
from tests.support.qwen import Reference, raw_prompt, reference_processor, save_qwen_vl, timed

SCRIPT = Path(__file__).parents[2] / "examples" / "qwen_vl_script.py"


def test_the_usual_script_gives_what_transformers_would(tmp_path, monkeypatch, capsys):
    folder = save_qwen_vl(tmp_path / "model", "2.5")
    image, *frames = paths = [str(tmp_path / f"{seed}.png") for seed in range(6)]
    for seed, path in enumerate(paths):
        noise(150, 100, seed).save(path)
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(folder), *paths, "--max-tokens", "1"])
    with recorded_logits() as rows:
        runpy.run_path(str(SCRIPT), run_name="__main__")

    processor, lines = reference_processor(folder), capsys.readouterr().out.splitlines()
    cases = [("image", image, "What is this?"), ("video", frames, "What happens?")]
    for (kind, source, question), logits, line in zip(cases, rows, lines, strict=True):
        part = {"type": kind, kind: source, "min_pixels": 16 * 28 * 28, "max_pixels": 256 * 28 * 28}
        messages = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
        images, videos = process_vision_info(messages)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        prompt = raw_prompt(text, images or [], [timed(video, 2) for video in videos or []])
        assert mean_kl(Reference(folder, prompt).logits([0]), logits[None]) < 1e-4
        assert line.startswith(f"{kind}: '")
    assert not torch.equal(*rows)
