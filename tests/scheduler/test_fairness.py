"""How requests share slots, tokens, pages and the encoder. Waits are counted in steps."""

import random
from collections import Counter
from itertools import count

import pytest

from tests.support.scheduling import HashingWorker, prompt_of, scheduler_of, sequence_of, unit_of


class Driver:
    def __init__(self, **limits):
        self.scheduler = scheduler_of(**{"pages": 4096, "tokens": 64, "encode_cost": 16} | limits)
        self.worker, self.ids, self.steps, self.ended = HashingWorker(), count(), [], []

    def add(self, *prompts, new_tokens=1, priority=0):
        """As one request."""
        call = object()
        sequences = [sequence_of(next(self.ids), each, new_tokens, call, priority) for each in prompts]
        for sequence in sequences:
            self.scheduler.add(sequence)
        return sequences

    def step(self, times=1, **failures):
        for _ in range(times):
            self.steps.append(step := self.scheduler.schedule())
            progress = self.scheduler.commit(step, self.worker.execute(step, **failures))
            self.ended += [each.sequence for each in progress if each.ended]

    def steps_for(self, sequences):
        before = len(self.steps)
        while not set(sequences) <= set(self.ended):
            self.step()
        return len(self.steps) - before

    @property
    def tokens(self):
        return sum(len(chunk.token_ids) for step in self.steps for chunk in step.chunks)


def text(number, length=20):
    return prompt_of([number] * length)


def images(first, number):
    return prompt_of(*(unit_of(first + index, 16) for index in range(number)), [1])


LARGE = {
    "answers": ([text(1)] * 64, 200),
    "prompts": ([text(number) for number in range(512)], 30),
    "long prompts": ([text(number, 300) for number in range(64)], 1),
    "one long prompt": ([text(1, 4000)], 1),
    "images": ([images(0, 200)], 1),
    "prompts with images": ([images(10 * number, 3) for number in range(64)], 30),
}


@pytest.mark.parametrize("priority", [0, -1])
@pytest.mark.parametrize("pages", [256, 4096])
@pytest.mark.parametrize("large", LARGE)
def test_a_small_request_beside_a_large_one_takes_a_few_steps(large, pages, priority):
    driver, (prompts, new_tokens) = Driver(pages=pages, sequences=16), LARGE[large]
    others = driver.add(*prompts, new_tokens=new_tokens, priority=priority)
    turns = 4 if priority else 2
    for number in range(1000, 1003):
        driver.step(3)
        assert driver.steps_for(driver.add(text(number))) <= turns
        assert driver.steps_for(driver.add(images(number, 1))) <= 2 * turns
    assert others[-1] not in driver.ended


def test_a_small_request_is_not_held_up_by_a_prefix_that_it_shares_with_a_large_one():
    driver = Driver()
    driver.add(text(1, 4000))
    driver.add(text(2, 4000))
    driver.step()
    (small,) = driver.add(text(2))
    assert (driver.steps_for([small]) <= 4, small.cached_tokens) == (True, 16)


def test_a_large_request_gets_every_other_step_among_small_ones():
    driver = Driver()
    (large,) = driver.add(text(0, 640))
    for number in range(1, 21):
        driver.add(text(number, 64))
        driver.step()
    assert large in driver.ended


def test_equal_requests_finish_one_after_the_other():
    driver = Driver()
    requests = [driver.add(text(number, 256)) for number in range(4)]
    assert [driver.steps_for(each) for each in requests] == [4] * 4


def test_two_large_requests_come_to_share_the_slots():
    driver = Driver(sequences=16, tokens=512)
    first = driver.add(*map(text, range(200)), new_tokens=10)
    driver.step(3)
    driver.add(*map(text, range(200, 400)), new_tokens=10)
    driver.step(20)
    held = Counter(chunk.sequence_id < 200 for chunk in driver.steps[-1].chunks)
    assert list(held.values()) == [8, 8]
    assert sum(each.preemptions for each in first) == 5


@pytest.mark.parametrize("cache", [True, False])
def test_yielding_a_slot_costs_at_most_a_page(cache):
    def tokens_computed(chats):
        driver = Driver(sequences=4, cache=cache)
        large = driver.add(*(text(number, 200) for number in range(4)), new_tokens=100)
        driver.step(20)
        for number in range(chats):
            driver.steps_for(driver.add(text(100 + number)))
            driver.step(2)
        driver.steps_for(large)
        assert sum(each.preemptions for each in large) == chats
        return driver.tokens, [each.token_ids for each in large]

    (alone, answers), (beside, same) = tokens_computed(0), tokens_computed(20)
    assert same == answers
    assert beside - alone <= 20 * (20 + 16)


def test_a_sequence_whose_image_is_half_encoded_is_not_the_one_to_yield():
    driver = Driver(sequences=2)
    decoding, encoding = driver.add(text(0), images(0, 1), new_tokens=9)
    driver.step(out_of_time=True)
    driver.add(text(1))
    driver.step(out_of_time=True)
    assert (decoding.preemptions, encoding.preemptions) == (1, 0)


def test_the_request_with_the_most_sequences_yields_pages_to_an_answer_that_grows():
    driver = Driver(pages=16)
    large = driver.add(*map(text, range(7)), new_tokens=60)
    driver.step(4)
    (small,) = driver.add(text(100), new_tokens=60)
    assert driver.steps_for([small]) <= 61
    assert (small.preemptions, any(each.preemptions for each in large)) == (0, True)


def test_small_requests_pass_one_that_lacks_pages_and_do_not_delay_it():
    def steps_taken(with_small):
        driver = Driver(pages=84, tokens=2048)
        driver.add(text(0, 200), new_tokens=10)
        (blocked,) = driver.add(text(1, 1280))
        for number in range(2, 100):
            small = driver.add(text(number), new_tokens=50) if with_small and number < 7 else []
            driver.step()
            assert all(len(each.token_ids) == 21 for each in small)
            if blocked in driver.ended:
                break
        return len(driver.steps)

    assert steps_taken(with_small=True) == steps_taken(with_small=False) == 11


def test_passing_wastes_little_work_in_a_cache_that_is_far_too_small():
    def tokens_computed(pages):
        driver, chance = Driver(pages=pages, tokens=1024, sequences=64), random.Random(0)
        prompts = [text(number, int(10 ** chance.uniform(1.3, 3))) for number in range(60)]
        driver.steps_for([driver.add(each, new_tokens=chance.randrange(1, 30))[0] for each in prompts])
        return driver.tokens

    assert 1 < tokens_computed(pages=150) / tokens_computed(pages=4096) < 1.1


def test_requests_start_in_the_order_of_priority_and_then_of_arrival():
    driver = Driver(sequences=1)
    requests = [driver.add(text(i), new_tokens=3, priority=each)[0] for i, each in enumerate([5, 0, -2, 0])]
    driver.steps_for(requests)
    assert [each.id for each in driver.ended] == [2, 1, 3, 0]


@pytest.mark.parametrize("limits", [{"sequences": 2}, {"pages": 8}], ids=["slots", "pages"])
def test_an_urgent_request_preempts_the_least_urgent(limits):
    driver = Driver(tokens=512, **limits)
    least, other = (driver.add(text(each, 50), new_tokens=9, priority=each)[0] for each in (2, 1))
    driver.step()
    assert driver.steps_for(driver.add(text(0, 50))) == 1
    assert (least.preemptions, other.preemptions) == (1, 0)


def test_an_urgent_prompt_gets_three_steps_in_four():
    driver = Driver()
    driver.add(text(0, 700))
    assert driver.steps_for(driver.add(text(1, 64 * 12), priority=-1)) <= 16
