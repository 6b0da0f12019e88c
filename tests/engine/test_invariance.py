"""A cache, a batch, a chunk or a thread count changes speed and nothing else, to the bit."""

from functools import partial

import PIL.Image
import pytest

from foveal import LLM, SamplingParams
from foveal.ops.cpu_backend import instruction_sets
from tests.support.engines import bits, greedy, ledger, noise, page_bytes, user
from tests.support.instruction_sets import BUILT_SETS
from tests.support.threads import threads

MESSAGES = user("Compare", noise(seed=1), "with", noise(30, 90, seed=2), "in detail.")
PARAMS = SamplingParams(seed=5, top_p=0.9, max_tokens=24, ignore_eos=True, logprobs=20)
NO_CACHES = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}


@pytest.fixture(scope="module", params=BUILT_SETS, autouse=True)
def _instruction_set(request):
    if request.param not in instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOVEAL_BACKEND", request.param)
        yield


@pytest.fixture(scope="module")
def alone(_instruction_set, tiny_smolvlm):
    return bits(LLM(tiny_smolvlm, enforce_eager=True, **NO_CACHES).chat(MESSAGES, PARAMS)[0])


def test_the_image_matters(tiny_smolvlm, alone):
    other = user("Compare", noise(seed=1), "with", noise(30, 90, seed=3), "in detail.")
    assert LLM(tiny_smolvlm).chat(other, PARAMS)[0].outputs[0].logprobs[0] != alone[0][2][0]


def test_in_a_batch(tiny_smolvlm, alone):
    others = [user("Hello"), user(noise(seed=1), "What?"), user(noise(seed=7), "x" * 300)]
    outputs = LLM(tiny_smolvlm).chat([*others, MESSAGES, *others], PARAMS)
    assert bits(outputs[3]) == alone


@pytest.mark.parametrize("size", [1, 2, 7, 16, 33, 129])
def test_in_chunks(tiny_smolvlm, alone, size):
    assert bits(LLM(tiny_smolvlm, max_num_batched_tokens=size).chat(MESSAGES, PARAMS)[0]) == alone


def test_in_chunks_of_every_size_through_one_unit(tiny_smolvlm):
    messages, options = user(noise(), "Hi"), {"mm_processor_kwargs": {"do_image_splitting": False}}
    [whole] = LLM(tiny_smolvlm, **options).chat(messages, greedy(2))
    for size in range(1, len(whole.prompt_token_ids) + 1):
        [chunked] = LLM(tiny_smolvlm, max_num_batched_tokens=size, **options).chat(messages, greedy(2))
        assert bits(chunked) == bits(whole), size


def test_from_either_cache(tiny_smolvlm, alone):
    llm = LLM(tiny_smolvlm)
    llm.chat(MESSAGES, PARAMS)
    [from_pages] = llm.chat(MESSAGES, PARAMS)
    llm.reset_prefix_cache()
    [from_units] = llm.chat(MESSAGES, PARAMS)
    assert from_pages.num_cached_tokens == (len(from_pages.prompt_token_ids) - 1) // 16 * 16
    assert (from_units.num_cached_tokens, [item.num_encoded_units for item in from_units.media]) == (
        0,
        [0, 0],
    )
    assert bits(from_pages) == bits(from_units) == alone


def test_from_a_hit_that_ends_inside_a_unit(tiny_smolvlm, alone):
    llm = LLM(tiny_smolvlm)
    llm.chat(user("Compare", noise(seed=1), "x"), greedy(1))
    llm.reset_mm_cache()
    [output] = llm.chat(MESSAGES, PARAMS)
    assert any(start < output.num_cached_tokens < end for start, end in output.media[0].spans)
    assert bits(output) == alone


@pytest.mark.parametrize("options", [{}, NO_CACHES], ids=["cached", "uncached"])
def test_after_preemption(tiny_smolvlm, alone, options):
    probe = LLM(tiny_smolvlm)
    pages = len(probe.chat(MESSAGES, greedy(1))[0].prompt_token_ids) // 16 + 3
    llm = LLM(tiny_smolvlm, kv_cache_memory_bytes=pages * page_bytes(probe), **options)
    _, output = llm.chat([user("Hi"), MESSAGES], [greedy(80), PARAMS])
    assert output.metrics.num_preemptions
    assert bits(output) == alone
    assert ledger(llm) == (0, 0, 0)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_on_any_number_of_threads(tiny_smolvlm, alone, count):
    llm = LLM(tiny_smolvlm)  # first, as it lowers the count to the machine's cores
    with threads(count):
        assert bits(llm.chat(MESSAGES, PARAMS)[0]) == alone


@pytest.mark.parametrize("quantization", ["int8", "int4", "w8a8"])
def test_with_quantized_weights(tiny_smolvlm, alone, quantization):
    load = partial(LLM, tiny_smolvlm, quantization=quantization)
    expected = bits(load(enforce_eager=True, **NO_CACHES).chat(MESSAGES, PARAMS)[0])
    assert expected != alone
    for count, size in [(1, 1), (3, 7), (2, 1024)]:
        llm = load(max_num_batched_tokens=size)
        with threads(count):
            outputs = llm.chat([*[user("Hello")] * 9, MESSAGES], PARAMS)
        assert bits(outputs[-1]) == expected


def test_lookalike_images_do_not_share_a_cache_entry(tiny_smolvlm):
    data = bytes(range(0, 216, 3))
    indexed = [PIL.Image.frombytes("P", (6, 4), bytes(range(24))) for _ in range(2)]
    indexed[0].putpalette(data)
    indexed[1].putpalette(data[::-1])
    glass = PIL.Image.new("RGBA", (8, 8), (9, 9, 9, 100))
    wide, tall = (PIL.Image.frombytes("RGB", size, data) for size in [(6, 4), (4, 6)])
    prompts = [
        {"prompt": "<image>?", "multi_modal_data": {"image": image}, **options}
        for image, options in [
            (wide, {}),
            (tall, {}),
            (indexed[1], {}),
            (glass, {}),
            (glass, {"media_io_kwargs": {"image": {"rgba_background_color": (0, 0, 0)}}}),
            (wide, {"mm_processor_kwargs": {"size": {"longest_edge": 90}}}),
            (indexed[0], {}),  # the pixels of `wide` again
        ]
    ]
    warm = [bits(output) for output in LLM(tiny_smolvlm).generate(prompts, greedy())]
    assert warm == [bits(output) for output in LLM(tiny_smolvlm, **NO_CACHES).generate(prompts, greedy())]
    assert len(set(map(repr, warm))) == len(prompts) - 1
    assert warm[-1] == warm[0]
