import asyncio
from functools import partial

import pytest

from foveal import MediaError
from foveal.engine.aio.admission import Admission
from foveal.engine.aio.memory_budget import MAX_DECODED_AHEAD, Claim, MemoryBudget
from foveal.media.limits import MediaLimits
from tests.support.server import wait_until


def test_a_failed_request_frees_its_pixels_before_its_caller_leaves():
    def fail():
        raise MediaError("cut short")

    async def run():
        admission = Admission(2**20, MediaLimits())
        with admission.admit() as ticket:
            for index in range(MAX_DECODED_AHEAD):
                ticket.claim(index, 10, fail if index == MAX_DECODED_AHEAD - 1 else list)
            with pytest.raises(MediaError, match="cut short"):
                await ticket.until(lambda: False)
            await asyncio.to_thread(wait_until, lambda: not admission.budget.pixel_bytes)
            assert ticket in admission.tickets
        admission.close()

    asyncio.run(run())


class Claims:
    """On a budget with 700 bytes for pixels, and 100 more in reserve."""

    def __init__(self):
        self.budget, self.granted = MemoryBudget(1600), []

    def request(self, owner, size, count=1, priority=0):
        claims = [Claim(size, owner, priority) for _ in range(count)]
        for claim in claims:
            self.budget.request(claim, partial(self.granted.append, claim))
        return claims


@pytest.mark.parametrize(
    ("size", "count"), [(1, 512), (100, 512), (5000, 2)], ids=["ahead", "bytes", "oversized"]
)
def test_a_small_image_is_decoded_at_once_beside_a_large_request(size, count):
    claims = Claims()
    large, (small,) = claims.request("large", size, count), claims.request("small", 50)
    assert (small in claims.granted, large[-1] in claims.granted) == (True, False)


def test_images_that_pass_a_large_one_do_not_delay_it():
    claims = Claims()
    (first,), (large,) = claims.request("first", 400), claims.request("large", 700)
    for owner in range(5):
        claims.request(owner, 50)
    assert [claim.owner for claim in claims.granted] == ["first", 0, 1]
    claims.budget.release(first)
    assert (claims.granted[3:], claims.budget.pixel_bytes) == ([large], 800)


def test_requests_take_turns_to_decode_in_the_order_of_priority():
    claims = Claims()
    claims.request("first", 700)
    for owner, priority in [("a", 0), ("late", 1), ("b", 0), ("urgent", -1)]:
        claims.request(owner, 700, 2, priority)
    for claim in claims.granted:  # which each release extends
        claims.budget.release(claim)
    assert " ".join(claim.owner for claim in claims.granted) == "first urgent urgent a b a b late late"
