"""Notices an answer that has begun to loop."""

from collections.abc import Sequence

from foveal.structured_outputs.params import RepetitionDetectionParams


def ends_in_a_loop(token_ids: Sequence[int], params: RepetitionDetectionParams) -> bool:
    longest = min(params.max_pattern_size, len(token_ids) // max(1, params.min_count))
    return any(
        token_ids[-1] == token_ids[-1 - size]  # settles nearly every size without a copy
        and token_ids[-size * (params.min_count - 1) :] == token_ids[-size * params.min_count : -size]
        for size in range(max(1, params.min_pattern_size), longest + 1)
    )
