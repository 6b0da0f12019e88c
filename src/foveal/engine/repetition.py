"""`repetition_detection`: notices when an answer ends in copies of one run of tokens."""

import numpy as np

from foveal.options.structured_outputs import RepetitionDetectionParams

_MOST_TOKENS = 2**31 - 1


class RepetitionDetector:
    """A token costs the same however long the answer is, since it only extends or ends each size's match."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._shortest = max(1, params.min_pattern_size)
        sizes = np.arange(self._shortest, params.max_pattern_size + 1)
        self._needed = sizes * min(params.min_count - 1, _MOST_TOKENS)
        self._matched = np.zeros_like(sizes)  # how many of the last tokens equal the one a size earlier
        self._latest = np.full(params.max_pattern_size, -1)  # the last token first

    def push(self, token_id: int) -> bool:
        """Whether the answer now ends in a loop."""
        self._matched = (self._matched + 1) * (self._latest[self._shortest - 1 :] == token_id)
        self._latest[1:] = self._latest[:-1]
        self._latest[:1] = token_id
        return bool((self._matched >= self._needed).any())
