"""Buckets, padding and reused buffers give eager results. On a CPU, an eager replay stands in for a graph."""

from functools import partial

import numpy as np
import pytest
import torch

from foveal.ops.backend import Batch
from foveal.ops.cuda import graphs, layout
from foveal.ops.cuda.decoder_graphs import DecoderGraphs
from foveal.ops.cuda.layout import Layout, lay_out
from foveal.ops.cuda.transfers import upload
from foveal.ops.cuda.vision_graphs import MOST_PATCHES
from foveal.ops.torch_backend import TorchBackend
from tests.cuda.models import model_on, units_of
from tests.support.devices import cuda_backend
from tests.support.engines import greedy, noise


@pytest.fixture
def recorded(monkeypatch):
    """The work of each graph that is recorded."""
    works, record = [], graphs.Graphs._record
    monkeypatch.setattr(graphs.Graphs, "_record", lambda self, work: works.append(work) or record(self, work))
    return works


def assert_near(actual, expected):
    bound = max(1e-5, 4 * torch.finfo(actual.dtype).eps)
    assert actual.shape == expected.shape
    errors = (actual.float().cpu() - expected.float().cpu()).norm(dim=1)
    assert (errors <= bound * expected.float().cpu().norm(dim=1)).all()


def test_units_share_a_graph_and_padding_reaches_none(device, folder_of, family, recorded):
    model, reference = (model_on(ops, folder_of(family)) for ops in (cuda_backend(device), TorchBackend()))
    a, b, c, d = units_of(folder_of(family), 4)
    first = model.encode([a, b, c, d])
    for buffer in model.encode._captured._buffers.values():
        if buffer.is_floating_point():
            buffer.fill_(torch.nan)
    second = model.encode([d, a, c])
    assert len(recorded) == 1
    assert_near(first, torch.cat([reference.encode([unit]) for unit in (a, b, c, d)]))
    assert_near(second, torch.cat([reference.encode([unit]) for unit in (d, a, c)]))


def test_buckets_are_few_and_what_fits_none_runs_eagerly(device, recorded):
    ops, heights = cuda_backend(device), []

    def forward(x):
        heights.append(len(x))
        return x.view(-1, 9).sum(dim=1, keepdim=True)

    captured = ops.capture_vision(forward, group=9)
    for tokens in [1, 40, 41, 47, 1000, 1820, 1, 1821]:
        x = torch.from_numpy(np.random.default_rng(tokens).integers(0, 9, (9 * tokens, 1))).float()
        assert torch.equal(captured(tokens, x).cpu(), x.view(-1, 9).sum(dim=1, keepdim=True))
    assert sorted(set(heights)) == [9 * tokens for tokens in (32, 40, 48, 1024, 1820, 1821)]
    assert MOST_PATCHES < 9 * 1821
    assert len(recorded) == 5


def test_a_tower_has_one_graph_for_a_bucket_whatever_its_segments(device, recorded):
    ops, random = cuda_backend(device), np.random.default_rng(0)
    captured = ops.capture_vision(lambda x, lengths: ops.attention(x, x, x, 1, lengths, lengths), group=1)
    for lengths in [[256], [1] * 200, [130, 0, 7, 100], [3], [64, 64, 64]]:
        x = torch.from_numpy(random.normal(size=(sum(lengths), 16))).to(ops.dtype)
        expected = TorchBackend().attention(*[x.float()] * 3, 1, lengths, lengths)
        assert_near(captured(len(x), x, lengths), expected)
    assert len(recorded) == 1
    every_size = range(1, MOST_PATCHES + 1)
    assert len({captured._bucket(rows) for rows in every_size}) == 25


def test_the_decoders_padding_reaches_no_result_and_no_cache(device, tiny_llama, recorded, monkeypatch):
    monkeypatch.setattr(layout, "ROW_BUCKETS", (2, 8))
    ops = cuda_backend(device)
    decoder, pages = model_on(ops, tiny_llama).decoder, [[3, 1], [2], [0]]
    config = decoder.config
    caches = [[ops.new_cache(4, config.heads).fill_(7) for _ in range(config.depth)] for _ in range(2)]
    eager = partial(decoder.forward, caches=caches[0])
    captured = DecoderGraphs(ops, partial(decoder.forward, caches=caches[1]), config.width, [config.rotary])
    captured.capture_all()
    assert all((cache == 7).all() for cache in caches[1])

    starts = np.zeros(3, int)
    for counts in [(11, 1, 1), (3, 4, 1), (1, 1, 1), (2, 0, 0), (0, 1, 0)]:
        live = np.flatnonzero(counts)
        own = starts[live].tolist(), [counts[i] for i in live], [pages[i] for i in live]
        positions = torch.cat([torch.arange(starts[i], starts[i] + counts[i]) for i in live])
        laid_out = Layout.of(upload(lay_out(*own, config.heads), ops.device))
        batch = Batch.of(decoder.rotations(positions[None]), *own, layout=laid_out)
        x = decoder.embed(positions + 9 * len(live))
        captured._inputs.fill_(torch.nan)
        assert_near(captured(x, batch), eager(x, batch))
        starts += counts
    assert len(recorded) == 2
    for ours, theirs in zip(caches[1], caches[0], strict=True):
        assert_near(ours.flatten(1), theirs.flatten(1))
        assert (ours.flatten(1) == 7).all(dim=1).sum() == 4 * 16 - starts.sum()


def test_enforce_eager_records_nothing(cuda_llm, folder_of, recorded):
    llm = cuda_llm(folder_of("idefics3"), enforce_eager=True)
    llm.image_embeds(noise(), mm_processor_kwargs={"do_image_splitting": False})
    llm.generate("Hi", greedy(1))
    assert not recorded
