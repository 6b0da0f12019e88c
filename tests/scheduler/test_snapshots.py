"""Where a model with recurrent layers can go on from."""

from dataclasses import replace

from tests.support.scheduling import UNITS, HashingWorker, prompt_of, run, scheduler_of, sequence_of


def cached(*prompts, together=False, answer=1, **limits):
    """The tokens of each that came from the cache. A function gives a prompt from the sequence before."""
    scheduler, worker, sequences = scheduler_of(**{"pages": 400, "states": 40} | limits), HashingWorker(), []
    for prompt in prompts:
        sequences.append(
            sequence_of(len(sequences), prompt(sequences[-1]) if callable(prompt) else prompt, answer)
        )
        if not together:
            run(scheduler, sequences[-1], worker=worker)
    run(scheduler, *sequences * together, worker=worker)
    return [sequence.cached_tokens for sequence in sequences]


def test_after_a_branch_and_not_beyond_it():
    asked = [prompt_of([1] * 20, UNITS[3], [2] * 30, [last] * 40) for last in (3, 4)]
    assert cached(*asked) == cached(*asked, together=True) == [0, 32]
    assert cached(*(replace(prompt, branches=()) for prompt in asked)) == [0, 0]


def test_at_the_end_of_an_answer():
    assert cached(prompt_of([1] * 5), lambda last: prompt_of(last.token_ids, [2]), answer=70) == [0, 64]


def test_at_intervals():
    assert cached(prompt_of([1] * 1500), prompt_of([1] * 1400, [2] * 9), tokens=700) == [0, 1024]


def test_where_prompts_have_been_seen_to_part():
    assert cached(*(prompt_of([1] * 100, [last] * 40) for last in (2, 3, 4))) == [0, 0, 96]


def test_a_long_answer_keeps_one_snapshot():
    scheduler = scheduler_of(states=40)
    run(scheduler, sequence_of(0, prompt_of([1]), 300))
    assert scheduler.states.slots.count_idle(range(40)) == 1
