"""An index of a folder's pictures."""

import pytest
import torch
from click.testing import CliRunner

from foveal import LLM, ConfigError, FovealError, run_batch
from foveal.cli import run_batch as command
from tests.support.batch import records
from tests.support.dual_encoders import as_prompts, vectors
from tests.support.engines import noise


def test_an_index_resumes_and_takes_in_new_files(tiny_siglip, tmp_path, monkeypatch):
    photos, index = tmp_path / "photos", tmp_path / "index.jsonl"
    (photos / "2024").mkdir(parents=True)
    names = ["a.png", "2024/b.jpg", "c.webp", "d.png"]
    for seed, name in enumerate(names[:3]):
        noise(seed=seed).save(photos / name)
    job = run_batch(photos, index, model=tiny_siglip, embed=True)
    first = next(job)
    job.close()

    noise(seed=3).save(photos / names[3])
    noise(seed=4).save(photos / "e.pdf", save_all=True, append_images=[noise(seed=5)])
    monkeypatch.setattr(command, "DEFAULT_EMBEDDER", str(tiny_siglip))
    result = CliRunner().invoke(command.run_batch, ["-i", str(photos), "-o", str(index), "--embed"])
    assert result.exit_code == 0, result.output
    rows = records(index)
    assert first in rows
    assert sorted(row["custom_id"] for row in rows) == sorted([*names, "e.pdf#page=1", "e.pdf#page=2"])
    stored = {row["custom_id"]: row["response"]["body"]["data"][0]["embedding"] for row in rows}
    expected = vectors(LLM(tiny_siglip), as_prompts(photos / name for name in names))
    assert torch.equal(torch.tensor([stored[name] for name in names]), expected)
    with pytest.raises(ConfigError, match="embed was True"):
        next(run_batch(photos, index, model=tiny_siglip, prompt="What?"))


def test_a_job_that_cannot_embed_is_refused_at_once(tiny_llama, tmp_path):
    noise().save(photo := tmp_path / "a.png")
    for options, message in [({"prompt": "What?"}, "cannot go with a prompt"), ({}, "takes no images")]:
        with pytest.raises(FovealError, match=message):
            next(run_batch(photo, tmp_path / "index.jsonl", model=tiny_llama, embed=True, **options))
