"""Caches that are small, or that have seen something similar, give what no cache gives."""

import gc
import weakref
from unittest import mock

import pytest

from foveal import LLM, PromptTooLongError
from foveal.core.units import Unit
from tests.support.engines import bits, greedy, ledger, noise, page_bytes, runner_of, user
from tests.support.media_fixtures import counter_clip

UNSPLIT = {"mm_processor_kwargs": {"do_image_splitting": False}}
UNIT_BYTES = 16 * 48 * 4  # a tile's rows in float32, and by chance its pixels too


@pytest.fixture(scope="module")
def uncached(tiny_smolvlm):
    return LLM(tiny_smolvlm, enable_prefix_caching=False, mm_processor_cache_gb=0, **UNSPLIT)


def with_room_for(units):
    return {"mm_processor_cache_gb": 2 * units * UNIT_BYTES / 2**30, **UNSPLIT}


def test_one_clip_at_two_frame_counts(tiny_smolvlm, uncached):
    llm, clip = LLM(tiny_smolvlm), counter_clip(40)
    for count in (8, 16, 8):
        messages = user({"video": clip, "num_frames": count})
        [output] = llm.chat(messages, greedy())
        assert len(output.media[0].frame_times) == count
        assert bits(output) == bits(uncached.chat(messages, greedy())[0])
    assert output.media[0].num_encoded_units == 0


def test_more_images_than_the_cache_holds_through_preemption(tiny_smolvlm, uncached):
    conversations = [user(noise(seed=seed)) for seed in (1, 2, 3, 1)]
    expected = uncached.chat(conversations, greedy(95))
    pages = 4 * (len(expected[0].prompt_token_ids) // 16 + 1)  # all start, but cannot all finish
    llm = LLM(
        tiny_smolvlm,
        kv_cache_memory_bytes=pages * page_bytes(uncached),
        enable_prefix_caching=False,
        **with_room_for(2),
    )
    encoder = runner_of(llm).encoder
    with mock.patch.object(encoder, "_compute", wraps=encoder._compute) as compute:
        outputs = llm.chat(conversations, greedy(95))
    assert any(output.metrics.num_preemptions for output in outputs)
    assert sum(len(call.args[0]) for call in compute.call_args_list) > 3  # one was missed, and encoded again
    assert (list(map(bits, outputs)), ledger(llm)) == (list(map(bits, expected)), (0, 0, 0))


def test_an_image_of_a_refused_prompt_works_in_the_next(tiny_smolvlm, uncached):
    llm = LLM(tiny_smolvlm, **UNSPLIT)
    with pytest.raises(PromptTooLongError):
        llm.chat(user(noise(), "~" * 2000))
    retried, expected = (each.chat(user(noise(), "Hi"), greedy())[0] for each in (llm, uncached))
    assert bits(retried) == bits(expected)


def test_small_caches_keep_their_size_over_many_images_without_the_collector(tiny_smolvlm):
    llm, alive, make = LLM(tiny_smolvlm, **with_room_for(4)), weakref.WeakSet(), Unit.of

    def tracked(*arguments):
        alive.add(unit := make(*arguments))
        return unit

    gc.disable()
    try:
        with mock.patch.object(Unit, "of", tracked):
            for first in range(0, 500, 50):  # in batches, which a cached slice would keep alive
                llm.chat([user(noise(32, 32, seed)) for seed in range(first, first + 50)], greedy(1))
                llm.generate("x", greedy(1))  # a step delivers the last one's evictions
                rows = runner_of(llm).encoder.rows.values()
                assert sum(each.untyped_storage().nbytes() for each in rows) == 4 * UNIT_BYTES
                assert len(alive) <= 4
    finally:
        gc.enable()


def test_a_reset_frees_an_idle_engines_rows(tiny_smolvlm):
    llm = LLM(tiny_smolvlm, **UNSPLIT)
    llm.chat(user(noise()), greedy(1))
    assert runner_of(llm).encoder.rows
    llm.reset_mm_cache()
    assert not runner_of(llm).encoder.rows
