"""Against what the authors' code gives on a small checkpoint, and against the published files."""

import hashlib
import io
import json
import math
from dataclasses import astuple

import av
import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file

from foveal import LLM
from foveal.layers.weights import Weights
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.models.minicpmv.slicing import Slicer
from foveal.models.registry import family_of
from foveal.ops.torch_backend import TorchBackend
from foveal.worker.loading import load_model
from tests.support.engines import greedy, mean_kl, recorded_logits
from tests.support.minicpmv import prompt_of, with_outliers
from tests.support.shared import shared_file

CASES = ["small", "landscape", "portrait", "two_images", "two_turns", "video"]


def reference(name):
    return shared_file(f"reference/minicpmv-2.6/{name}")


def rows_of(name):
    return [json.loads(line) for line in reference(name).read_text().splitlines()]


def case_named(name):
    return next(case for case in rows_of("cases.jsonl") if case["name"] == name)


def picture(path, size=None):
    image = PIL.Image.open(shared_file(path)).convert("RGB")
    return image.resize(size, PIL.Image.Resampling.BICUBIC) if size else image


def lossless_mp4(frames, fps):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264rgb", rate=fps, options={"qp": "0", "preset": "ultrafast"})
        stream.cctx.pix_fmt, (stream.cctx.height, stream.cctx.width, _) = "rgb24", frames[0].shape
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def part_of(part):
    if part["type"] == "image":
        return {"type": "image", "image": picture(part["path"], part.get("resize"))}
    if part["type"] == "video":  # with a frame between the seconds that must be passed over
        frames = [np.asarray(picture(path)) for path in part["frames"]]
        clip = [shown for frame in frames for shown in (frame, np.zeros_like(frame))]
        return {"type": "video", "video": lossless_mp4(clip, fps=2)}
    return part


def messages_of(case):
    """The video case's options are left out: they must be the defaults for a video."""
    return [
        turn if isinstance(turn["content"], str) else turn | {"content": list(map(part_of, turn["content"]))}
        for turn in case["messages"]
    ]


@pytest.fixture(scope="module")
def exact():
    return LLM(reference("checkpoint"), dtype="float32")


@pytest.fixture(scope="module")
def native():
    return LLM(reference("checkpoint"))


def answer(llm, messages, tokens):
    with recorded_logits() as rows:
        [output] = llm.chat(messages, greedy(tokens))
    return output, torch.stack(rows)


def test_every_slicing_row():
    rows = rows_of("slicing.jsonl")
    assert len(rows) == 300
    for row in rows:
        slicing = Slicer(448, 14).slice(row["width"], row["height"], row["max_slice_nums"])
        expected = [row[key] for key in ("overview", "grid", "slice")]
        assert [size and list(size) for size in astuple(slicing)] == expected, row


def test_no_case_is_left_out():
    assert [case["name"] for case in rows_of("cases.jsonl")] == CASES


@pytest.mark.parametrize("name", CASES)
def test_case(exact, native, name):
    case = case_named(name)
    messages = messages_of(case)
    units = [span.unit for span in prompt_of(exact, messages).spans]
    assert [[side // 14 for side in unit.pixels.shape[1:3]] for unit in units] == case["patch_grids"]
    assert [unit.cost for unit in units] == list(map(math.prod, case["patch_grids"]))
    assert [hashlib.sha256(unit.pixels).hexdigest() for unit in units] == case["pixel_sha256"]

    output, logits = answer(exact, messages, 8)
    assert output.prompt_token_ids == case["prompt_token_ids"]
    assert [list(span) for item in output.media for span in item.spans] == case["image_bounds"]
    assert output.outputs[0].token_ids == case["output_token_ids"]
    for ours, best in zip(output.outputs[0].logprobs, case["top_logprobs"], strict=True):
        assert {token: entry.logprob for token, entry in ours.items()} == pytest.approx(dict(best), abs=1e-3)

    output, native_logits = answer(native, messages, 8)
    assert output.outputs[0].token_ids == case["output_token_ids"]
    assert mean_kl(logits, native_logits) < 1e-4


def test_the_resamplers_output(exact):
    checkpoint = SafetensorsCheckpoint(str(reference("checkpoint")))
    model, _ = load_model(checkpoint, family_of(checkpoint), TorchBackend())
    [span] = prompt_of(exact, messages_of(case_named("small"))).spans
    expected = load_file(reference("resampler_small.safetensors"))["resampler_output"][0]
    torch.testing.assert_close(model.encode([span.unit]), expected, atol=1e-4, rtol=0)


def test_native_path_with_outlier_channels(tmp_path):
    folder, messages = with_outliers(reference("checkpoint"), tmp_path), messages_of(case_named("two_turns"))
    (output, logits), (native_output, native_logits) = (
        answer(LLM(folder, dtype=dtype), messages, 8) for dtype in ("float32", "auto")
    )
    assert native_output.outputs[0].token_ids == output.outputs[0].token_ids
    assert mean_kl(logits, native_logits) < 1e-4


def test_reads_exactly_the_published_tensors(monkeypatch):
    checkpoint, shapes = SafetensorsCheckpoint(str(shared_file("checkpoints/MiniCPM-V-2_6"))), {}

    def stored(weights, name, *shape):
        shapes[weights._prefix + name] = shape
        return torch.empty(shape, device="meta")

    monkeypatch.setattr(Weights, "stored", stored)
    index = checkpoint.json("model.safetensors.index.json")
    monkeypatch.setattr(Weights, "__contains__", lambda own, name: own.name_of(name) in index["weight_map"])
    family = family_of(checkpoint)
    family.processor(checkpoint)
    family.model(checkpoint, Weights({}, TorchBackend("meta")))
    assert shapes.keys() == index["weight_map"].keys()
    assert 2 * sum(map(math.prod, shapes.values())) == index["metadata"]["total_size"]  # bfloat16
