import asyncio

import pytest

from foveal import MediaError
from foveal.engine.admission import Admission
from foveal.engine.memory_budget import MAX_DECODED_AHEAD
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
