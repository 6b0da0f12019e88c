"""`LLM.stream`, and what an interrupted or abandoned call leaves behind."""

import gc
import signal
from contextlib import closing
from unittest import mock

import pytest

from foveal import LLM, MediaError, RequestError
from foveal.scheduler.scheduler import Scheduler
from foveal.worker.model_runner import ModelRunner
from tests.support.engines import bits, greedy, ledger, noise, user

TURNS = user(noise(), "What?")


@pytest.fixture(scope="module")
def _shared(tiny_smolvlm):
    return LLM(tiny_smolvlm)


@pytest.fixture
def llm(_shared):
    yield _shared
    assert ledger(_shared) == (0, 0, 0)


def summed(outputs, samples=1):
    """In the form of `bits`."""
    answers = [answer for output in outputs for answer in output.outputs]
    own = [[answer for answer in answers if answer.index == index] for index in range(samples)]
    return [
        (
            [token for piece in pieces for token in piece.token_ids],
            "".join(piece.text for piece in pieces),
            [row for piece in pieces for row in piece.logprobs],
        )
        for pieces in own
    ]


@pytest.mark.parametrize("prompt", [TURNS, "Hello"], ids=["conversation", "raw"])
def test_the_pieces_add_up_to_the_whole_answer(llm, prompt):
    params = greedy(12, n=3, temperature=1, seed=4, prompt_logprobs=1)
    [whole] = (llm.generate if prompt == "Hello" else llm.chat)(prompt, params)
    outputs = list(llm.stream(prompt, params))
    assert summed(outputs, 3) == bits(whole)
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert max(len(answer.token_ids) for output in outputs for answer in output.outputs) == 1
    assert outputs[0].prompt_logprobs == whole.prompt_logprobs


def test_other_calls_may_run_between_the_pieces(llm):
    [whole], [other] = llm.chat(TURNS, greedy(9)), llm.generate("Hi", greedy(5))
    outputs = []
    for output in llm.stream(TURNS, greedy(9)):
        outputs.append(output)
        assert bits(llm.generate("Hi", greedy(5))[0]) == bits(other)
    assert summed(outputs) == bits(whole)
    assert outputs[-1].outputs[0].finish_reason == "length"


def test_closing_a_stream_aborts_its_request(llm):
    with closing(llm.stream(TURNS, greedy(900))) as stream:
        next(stream)
        assert ledger(llm)[0] == 1


def test_a_stream_that_is_collected_within_a_step_is_aborted_after_it(llm, monkeypatch):
    [expected], execute = llm.generate("Hi", greedy(5)), ModelRunner.execute
    streams = [llm.stream(TURNS, greedy(900))]
    next(streams[0])
    sequences = []

    def collect_then_execute(runner, step):
        streams.clear()
        gc.collect()
        sequences.append(ledger(llm)[0])
        return execute(runner, step)

    monkeypatch.setattr(ModelRunner, "execute", collect_then_execute)
    assert bits(llm.generate("Hi", greedy(5))[0]) == bits(expected)
    assert sequences == [2, 1, 1, 1, 1]


def test_errors_are_raised_from_the_stream(llm):
    with pytest.raises(MediaError, match=r"^image 1: "):
        next(llm.stream(user({"type": "image", "image": b"junk"})))
    with pytest.raises(RequestError, match="tools applies to conversations only"):
        next(llm.stream("Hello", tools=[{"type": "function"}]))


@pytest.mark.parametrize("method", ["_admit", "_commit_chunk", "_unpin", "add"])
def test_ctrl_c_within_the_scheduler_leaves_the_engine_whole(llm, method):
    [expected], original = llm.chat(TURNS, greedy()), getattr(Scheduler, method)

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        return original(*arguments, **options)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with mock.patch.object(Scheduler, method, interrupted), pytest.raises(KeyboardInterrupt):
            llm.chat([TURNS, user("Hi")], greedy())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert ledger(llm) == (0, 0, 0)
    assert bits(llm.chat(TURNS, greedy())[0]) == bits(expected)
