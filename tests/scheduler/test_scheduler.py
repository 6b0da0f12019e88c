"""The scheduler's bookkeeping: whatever happens, each sequence gets its own answer and nothing leaks."""

from collections import Counter, deque
from functools import cache
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import SamplingParams
from foveal.core.step import Draft, Sampling
from foveal.core.units import Prompt, Unit
from foveal.scheduler.sequence import Sequence
from tests.support.scheduling import (
    PAD,
    UNITS,
    HashingWorker,
    prompt_of,
    run,
    scheduler_of,
    sequence_of,
    unit_of,
)

pieces = st.one_of(st.sampled_from(UNITS), st.sampled_from([[1], [2] * 7, [3] * 16, [PAD] * 5]))
calls, priorities = st.sampled_from([None, "a", "a", "b"]), st.sampled_from([0, 0, 0, -1])
requests = st.tuples(st.lists(pieces, min_size=1, max_size=4), st.integers(1, 36), calls, priorities)
events = st.lists(
    st.one_of(
        st.tuples(st.just("arrive"), st.lists(requests, min_size=1, max_size=3)),
        st.tuples(st.just("steps"), st.integers(1, 12)),
        st.tuples(
            st.sampled_from(["abort", "fail", "fail unit", "slow", "interrupt", "forget"]), st.integers(0, 20)
        ),
    ),
    min_size=4,
    max_size=25,
)


@settings(max_examples=600)
@given(
    events=events,
    pages=st.integers(8, 12),
    rows=st.sampled_from([0, 10, 100]),
    sequences=st.sampled_from([1, 3, 8]),
    tokens=st.sampled_from([1, 7, 16, 200]),
    encode_cost=st.sampled_from([1, 10, 100]),
    cache=st.booleans(),
    depth=st.sampled_from([1, 2, 2, 3]),
    ahead=st.booleans(),
    states=st.sampled_from([0, 0, 0, 4, 9, 40]),
    whole=st.sampled_from([False, False, True]),
    drafts=st.none() | st.tuples(st.integers(1, 40), st.integers(0, 40)),
)
def test_every_request_ends_once_with_its_own_answer_and_nothing_leaks(events, drafts, **limits):
    scheduler, worker = scheduler_of(**limits), HashingWorker()
    arrived, endings, completed = [], Counter(), []
    in_flight = deque()

    @cache
    def answer_alone(sequence):
        alone = sequence_of(0, sequence.prompt, sequence.max_length - len(sequence.prompt.token_ids))
        run(scheduler_of(), alone)
        return alone.token_ids

    def propose(decoding):
        """So many tokens, of which so many are right."""
        count, right = drafts
        rests = {each.id: answer_alone(each)[len(each.token_ids) :][:right] for each in decoding}
        return {key: list(map(Draft, [*rest, *[1000] * count][:count])) for key, rest in rests.items()}

    def plan(prompt_tokens):
        planned = scheduler.schedule(
            prompt_tokens, in_flight, propose if drafts and not limits["ahead"] else None
        )
        is_idle = not (scheduler.running or scheduler.waiting)
        assert planned.chunks or planned.encode or in_flight or is_idle, "stalled"
        beyond = max(unit.rows for unit in UNITS) - 1 if limits["whole"] else 0
        assert sum(len(chunk.token_ids) for chunk in planned.chunks) <= limits["tokens"] + beyond
        for digest, offset, length, _ in (rows for chunk in planned.chunks for rows in chunk.unit_rows):
            assert not limits["whole"] or (digest, offset + length) in {(u.digest, u.rows) for u in UNITS}
        assert len(planned.encode) <= 1 or sum(unit.cost for unit in planned.encode) <= limits["encode_cost"]
        assert len(scheduler.running) <= limits["sequences"]
        in_flight.append(planned)

    def step(prompt_tokens=None, **failures):
        """Later steps stay in flight through whatever happens next."""
        while len(in_flight) < limits["depth"]:
            plan(prompt_tokens)
        planned = in_flight.popleft()
        for progress in scheduler.commit(planned, worker.execute(planned, **failures)):
            endings[progress.sequence.id] += progress.ended
            if progress.ended and not progress.error:
                completed.append(progress.sequence)

    for kind, value in events:
        if kind == "arrive":
            for request, *rest in value:
                arrived.append(sequence_of(len(arrived), prompt_of(*request), *rest))
                scheduler.add(arrived[-1])
        elif kind == "steps":
            for _ in range(value):
                step()
        elif kind == "abort" and arrived:
            victim = arrived[value % len(arrived)]
            scheduler.remove(victim)
            endings[victim.id] = endings[victim.id] or 1
        elif kind == "fail":
            step(failing_sequences=[value % max(1, len(arrived))])
        elif kind == "fail unit":
            step(failing_units=[UNITS[value % len(UNITS)]])
        elif kind == "slow":
            step(prompt_tokens=value, out_of_time=True)
        elif kind == "interrupt":
            plan(None)
            while in_flight:
                worker.execute(in_flight.popleft())
        elif kind == "forget":
            scheduler.pages.forget()
            scheduler.units.forget()
    while scheduler.running or scheduler.waiting:
        step()
    for _ in range(limits["depth"]):
        step()  # delivers the last evictions

    assert [endings[sequence.id] for sequence in arrived] == [1] * len(arrived)
    assert (scheduler.pages.held, scheduler.units.pinned, scheduler.units.unfinished) == (0, 0, {})
    assert sorted(scheduler.pages.allocate() for _ in range(limits["pages"])) == list(range(limits["pages"]))
    if states := scheduler.states:
        assert (states.slots.held, states.spare) == (0, limits["states"] - 2 * states.most_sequences)
        assert sorted(states.slots.allocate() for _ in range(limits["states"])) == list(
            range(limits["states"])
        )
    assert set(worker.units.values()) == {unit for unit in UNITS if scheduler.units.has(unit)}
    assert sum(unit.rows for unit in worker.units.values()) <= limits["rows"]
    for sequence in completed:
        assert sequence.token_ids == answer_alone(sequence)


@settings(max_examples=150)
@given(
    watched=st.lists(requests, min_size=1, max_size=4),
    rivals=st.lists(
        st.tuples(st.lists(pieces, max_size=2), st.integers(1, 6), calls), min_size=1, max_size=3
    ),
    pages=st.sampled_from([8, 12, 64]),
    sequences=st.sampled_from([1, 3, 8]),
    tokens=st.sampled_from([7, 16, 200]),
    encode_cost=st.sampled_from([1, 100]),
    cache=st.booleans(),
    depth=st.sampled_from([1, 2, 3]),
    ahead=st.booleans(),
)
def test_nobody_starves_while_rivals_never_stop_coming(watched, rivals, **limits):
    scheduler, worker, in_flight = scheduler_of(**limits), HashingWorker(), deque()
    ids, crowd = count(), 10

    def keep_the_engine_full():
        while (
            sum(each not in watched for each in (*scheduler.running.values(), *scheduler.waiting.values()))
            < crowd
        ):
            shape, new_tokens, call = rivals[(number := next(ids)) % len(rivals)]
            own = [each if isinstance(each, list) else unit_of(number, each.rows) for each in shape]
            scheduler.add(
                sequence_of(number, prompt_of([number], *own), new_tokens, call and f"rival {call}")
            )

    watched = [sequence_of(next(ids), prompt_of(*request), *rest) for request, *rest in watched]
    keep_the_engine_full()
    for sequence in watched:
        scheduler.add(sequence)
    # At worst, each waits 20 steps for every one of the crowd, and then takes 80 of its own.
    for _ in range(len(watched) * limits["depth"] * (20 * crowd + 80)):
        while len(in_flight) < limits["depth"]:
            in_flight.append(scheduler.schedule(None, in_flight))
        step = in_flight.popleft()
        scheduler.commit(step, worker.execute(step))
        keep_the_engine_full()
        if all(len(each.token_ids) == each.max_length for each in watched):
            return
    pytest.fail("starved")


def test_steps_in_flight_share_the_streams():
    scheduler, worker, in_flight = scheduler_of(depth=2), HashingWorker(), deque()
    for sequence_id in range(5):
        scheduler.add(sequence_of(sequence_id, prompt_of([sequence_id]), 9))
    members = []
    for _ in range(6):
        while len(in_flight) < 2:
            in_flight.append(scheduler.schedule(None, in_flight))
        step = in_flight.popleft()
        members.append([chunk.sequence_id for chunk in step.chunks])
        scheduler.commit(step, worker.execute(step))
    assert members == [[0, 1, 2], [3, 4]] * 3


def test_running_ahead_gives_every_stream_a_token_in_every_step():
    scheduler, worker, in_flight = scheduler_of(depth=2, ahead=True), HashingWorker(), deque()
    for sequence_id, new_tokens in enumerate([3, 5]):
        scheduler.add(sequence_of(sequence_id, prompt_of([sequence_id] * 15), new_tokens))
    members = []
    for _ in range(6):
        while len(in_flight) < 2:
            in_flight.append(scheduler.schedule(None, in_flight))
        step = in_flight.popleft()
        members.append([chunk.sequence_id for chunk in step.chunks])
        scheduler.commit(step, worker.execute(step))
    assert members == [[0, 1]] * 3 + [[1]] * 2 + [[]]


def test_a_step_in_flight_counts_for_nothing_once_its_sequence_is_preempted_and_admitted_again():
    scheduler, worker, sequence = scheduler_of(depth=2), HashingWorker(), sequence_of(0, prompt_of([1]), 5)
    scheduler.add(sequence)
    stale = scheduler.schedule()
    scheduler._preempt(sequence)
    again = scheduler.schedule(None, [stale])
    assert [len(scheduler.commit(step, worker.execute(step))) for step in (stale, again)] == [0, 1]


def test_a_unit_whose_reader_left_in_flight_is_encoded_again_for_the_next():
    scheduler, worker = scheduler_of(depth=2), HashingWorker()
    first, second = (sequence_of(i, prompt_of(UNITS[0])) for i in range(2))
    scheduler.add(first)
    encoding = scheduler.schedule()
    scheduler.remove(first)
    evicting = scheduler.schedule(None, [encoding])
    for step in (encoding, evicting):
        scheduler.commit(step, worker.execute(step))
    assert [step.encode for step in run(scheduler, second, worker=worker)] == [[UNITS[0]], []]


def test_a_step_is_not_changed_by_what_the_scheduler_does_later():
    scheduler, worker = scheduler_of(), HashingWorker()
    sampling = Sampling(SamplingParams(repetition_penalty=1.1), 0)
    scheduler.add(Sequence(0, prompt_of([1] * 16), sampling, 40))
    first = scheduler.schedule()
    scheduler.commit(first, worker.execute(first))
    run(scheduler, worker=worker)
    (chunk,) = first.chunks
    assert (len(chunk.pages), chunk.metadata.counts.in_answer.tolist(), chunk.metadata.generated) == (
        1,
        [0],
        0,
    )


def test_an_unfinished_unit_goes_before_the_next_image_of_an_older_sequence():
    scheduler, worker = scheduler_of(encode_cost=1, tokens=16), HashingWorker()
    scheduler.add(sequence_of(0, prompt_of([1] * 24, UNITS[0])))
    scheduler.add(sequence_of(1, prompt_of(UNITS[1])))
    begun = scheduler.schedule()
    scheduler.commit(begun, worker.execute(begun, out_of_time=True))
    encoded = [step.encode for step in [begun, *run(scheduler, worker=worker)] if step.encode]
    assert encoded == [[UNITS[1]], [UNITS[1]], [UNITS[0]]]


def test_units_under_a_prefix_hit_are_not_encoded_even_if_evicted():
    scheduler, worker = scheduler_of(rows=0), HashingWorker()
    run(scheduler, sequence_of(0, prompt_of(UNITS[2], [1] * 5)), worker=worker)
    second = sequence_of(1, prompt_of(UNITS[2], UNITS[0]))
    steps = run(scheduler, second, worker=worker)
    assert (second.cached_tokens, [step.encode for step in steps]) == (16, [[UNITS[0]], []])


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    sequences = [sequence_of(i, prompt_of(UNITS[3], [1] * 10, [i])) for i in range(3)]
    steps = run(scheduler_of(), *sequences)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 32, 32]
    assert sum(len(step.encode) for step in steps) == 1


def test_a_stream_gets_a_token_in_every_step_of_another_requests_prompt():
    stream, long = sequence_of(0, prompt_of([1]), 20), sequence_of(1, prompt_of(*UNITS))
    steps = run(scheduler_of(tokens=12, encode_cost=1), stream, long)
    assert len(steps) == 20
    assert max(len(step.encode) for step in steps) == 1


def test_prompts_are_paced_only_while_a_stream_waits():
    scheduler, worker = scheduler_of(), HashingWorker()
    scheduler.add(sequence_of(0, prompt_of([1] * 50), 9))
    sizes = []
    for sequence_id in (1, 2):
        step = scheduler.schedule(prompt_tokens=8)
        sizes.append([len(chunk.token_ids) for chunk in step.chunks])
        scheduler.commit(step, worker.execute(step))
        scheduler.add(sequence_of(sequence_id, prompt_of([2] * 50)))
    assert sizes == [[50], [1, 8]]


def test_text_does_not_wait_for_an_earlier_requests_encoding():
    scheduler = scheduler_of(encode_cost=1)
    for sequence_id, pieces in enumerate([UNITS[:2], [[1] * 5], UNITS[2:]]):
        scheduler.add(sequence_of(sequence_id, prompt_of(*pieces), call="one"))
    step = scheduler.schedule()
    assert (step.encode, [chunk.sequence_id for chunk in step.chunks], len(scheduler.waiting)) == (
        [UNITS[0]],
        [1],
        1,
    )


@pytest.mark.parametrize("second", [UNITS, UNITS[3:]], ids=["a sibling's prefix", "the encoder"])
def test_text_passes_a_waiting_request_and_does_not_starve_it(second):
    def steps_taken(with_text):
        scheduler, worker = scheduler_of(encode_cost=1, sequences=3), HashingWorker()
        scheduler.add(sequence_of(0, prompt_of(*UNITS)))
        scheduler.add(passed := sequence_of(1, prompt_of(*second, [1])))
        for steps in range(1, 20):
            text = sequence_of(1 + steps, prompt_of([steps]))
            if with_text:
                scheduler.add(text)
            step = scheduler.schedule()
            scheduler.commit(step, worker.execute(step))
            assert len(text.token_ids) == 1 + with_text
            if len(passed.token_ids) == passed.max_length:
                return steps
        pytest.fail("starved")

    assert 1 < steps_taken(with_text=True) == steps_taken(with_text=False)


def test_a_request_that_waits_for_pages_is_not_passed_by_one_of_its_size():
    scheduler = scheduler_of(pages=4)
    for sequence_id, length in enumerate([20, 40, 20]):
        scheduler.add(sequence_of(sequence_id, prompt_of([sequence_id] * length)))
    assert [chunk.sequence_id for chunk in scheduler.schedule().chunks] == [0]


def test_the_newest_is_preempted():
    old, new = (sequence_of(i, prompt_of([i] * 30), 30) for i in range(2))
    run(scheduler_of(pages=4), old, new)
    assert (old.preemptions, new.preemptions) == (0, 1)


def test_eviction_takes_the_tail_of_a_prefix_first():
    scheduler, worker = scheduler_of(pages=4), HashingWorker()
    first, other, again = (
        sequence_of(i, prompt_of(ids)) for i, ids in enumerate([[1] * 49, [2] * 17, [1] * 49])
    )
    for sequence in (first, other, again):
        run(scheduler, sequence, worker=worker)
    assert again.cached_tokens == 32


def digest_of(prompt):
    return sequence_of(0, prompt).page_digest(0)


@pytest.mark.parametrize("place", range(32))
def test_a_page_digest_covers_every_byte_of_a_units_digest(place):
    plain = Unit(bytes(32), UNITS[2].pixels, 16, 1)
    changed = Unit(bytes(place) + b"\1" + bytes(31 - place), UNITS[2].pixels, 16, 1)
    assert digest_of(prompt_of(plain)) != digest_of(prompt_of(changed))


def test_a_page_digest_covers_offsets_positions_and_the_salt():
    unit, base = UNITS[0], prompt_of(UNITS[0], [PAD] * 11)
    variants = [
        base,
        prompt_of([PAD], unit, [PAD] * 10),
        prompt_of([PAD] * 16),
        prompt_of(unit, [PAD] * 11, salt=b"x"),
        Prompt(base.token_ids, base.positions * 2, base.spans),
    ]
    assert len({prompt.token_ids for prompt in variants}) == 1
    assert len(set(map(digest_of, variants))) == len(variants)
