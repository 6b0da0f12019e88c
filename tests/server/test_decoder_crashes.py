"""A file that crashes FFmpeg or libheif fails alone, in a server and in a batch job. A cut one is named."""

import io

import pillow_heif
import pytest

from foveal import run_batch
from tests.server.client import CHAT, data_url, image, question, refusal, video
from tests.support.decoders import FATAL, crashing
from tests.support.media_fixtures import card, counter_clip

SCAN, FRAMES = "foveal.media.video.file.scan", "foveal.media.video.file.chosen_frames"
HEADER, SAMPLES = "foveal.media.heif.header", "foveal.media.heif.samples"
FREE_BOX = (8 + len(FATAL)).to_bytes(4) + b"free" + FATAL


def heic():
    pillow_heif.from_pillow(card()).save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("stage", [SCAN, FRAMES, HEADER, SAMPLES])
def test_a_server_goes_on(server, stage):
    def body(ending):
        is_video = stage in (SCAN, FRAMES)
        return question(video(counter_clip(4) + ending) if is_video else image(data_url(heic() + ending)))

    with crashing(stage):
        assert "crashed the decoder (Abort" in refusal(server.post(CHAT, json=body(FREE_BOX)))["message"]
        server.ask(body(b""))


def test_a_batch_job_goes_on(tiny_smolvlm, tmp_path):
    (folder := tmp_path / "in").mkdir()
    clip, photo = counter_clip(4), heic()
    for name, data in {
        "a.mp4": clip + FREE_BOX,
        "b.mp4": clip,
        "c.heic": photo + FREE_BOX,
        "d.heic": photo,
    }.items():
        (folder / name).write_bytes(data)
    with crashing(SCAN), crashing(SAMPLES):
        rows = list(run_batch(folder, tmp_path / "out", model=tiny_smolvlm, prompt="What?", max_tokens=1))
    assert {row["custom_id"] for row in rows if row["error"] is None} == {"b.mp4", "d.heic"}
    assert sum("crashed the decoder" in str(row["error"]) for row in rows) == 2


def test_a_batch_job_names_a_video_that_is_cut(tiny_smolvlm, tmp_path, caplog):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.mkv").write_bytes(counter_clip(40, container="matroska")[:-400])
    [row] = run_batch(folder, tmp_path / "out", model=tiny_smolvlm, prompt="What?", max_tokens=1)
    assert "cut short" in row["response"]["body"]["media"][0]["doubts"][0]
    assert "a.mkv: the file is unfinished" in caplog.text
