"""One answer in the making."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterator

import numpy as np

from foveal.core.step import PAGE_TOKENS, Readout, Sampling, SamplingMetadata, TokenCounts
from foveal.core.units import Positions, Prompt, Span


class Sequence:
    """Only the scheduler changes a sequence."""

    def __init__(
        self,
        sequence_id: int,
        prompt: Prompt,
        sampling: Sampling,
        max_length: int,
        readouts: tuple[Readout, ...] = (),
        call: Hashable = None,
        priority: int = 0,
    ) -> None:
        """Sequences with one `call` count as one request. Without one, it is a request of its own."""
        self.id = sequence_id
        self.priority = priority  # lower is sooner
        self.group = sequence_id if call is None else (call, priority)
        self.place = 0  # that it had in the queue when it last started
        self.prompt = prompt
        self.sampling = sampling
        self.max_length = max_length  # of prompt and answer together
        self.readouts = readouts
        self.token_ids = list(prompt.token_ids)
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.pages: list[int] = []
        self.state: int | None = None  # the slot of its recurrent state after `computed` tokens
        self.saves: dict[int, int] = {}  # by position, the slots that its planned chunk writes
        self.latest_snapshot = b""
        self.branches = {position // PAGE_TOKENS for position in prompt.branches}  # as numbers of pages
        self.pinned: set[Span] = set()  # spans whose units the encoder cache holds for this sequence
        self.encoded: set[Span] = set()  # spans whose units no cache had
        self.cached_tokens: int | None = None  # set when it first runs
        self.preemptions = 0
        self.may_draft = True
        self._counts: TokenCounts | None = None
        self._counted = len(self.token_ids)
        # Rotary positions need not count tokens: a video can take more of them, an image fewer.
        self._position_shift = int(prompt.positions.max()) + 1 - len(prompt.token_ids)
        root = repr((prompt.salt, prompt.adapter and prompt.adapter.digest)).encode()
        self._digests = [hashlib.sha256(root).digest()]  # the root, then one for each full page

    @property
    def is_decoding(self) -> bool:
        """Whether its last token is all that it has left to compute."""
        return len(self.prompt.token_ids) <= self.computed == len(self.token_ids) - 1

    @property
    def room_for_drafts(self) -> int:
        return self.max_length - len(self.token_ids) - 1 if self.may_draft else 0

    def pages_needed(self, drafts: int = 0) -> int:
        return -(-(len(self.token_ids) + drafts) // PAGE_TOKENS)

    def sampling_metadata(self, *, is_ahead: bool = False) -> SamplingMetadata:
        params, prompt_length = self.sampling.params, len(self.prompt.token_ids)
        if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
            counts = self._counts or TokenCounts.of_prompt(self.prompt.token_ids)
            self._counts, self._counted = counts.after(self.token_ids[self._counted :]), len(self.token_ids)
        generated = len(self.token_ids) + is_ahead - prompt_length
        return SamplingMetadata(self.sampling, self._counts, prompt_length, generated, is_ahead=is_ahead)

    def positions(self, start: int, end: int) -> Positions:
        known = self.prompt.positions
        if end <= known.shape[1]:
            return known[:, start:end]
        if end - start == 1:  # a stream's next token
            return np.full((len(known), 1), start + self._position_shift, np.int64)
        generated = np.arange(max(start, known.shape[1]), end) + self._position_shift
        return np.concatenate([known[:, start:], generated[None].repeat(len(known), axis=0)], axis=1)

    def spans(self, start: int, end: int) -> Iterator[Span]:
        """Those that overlap the tokens from `start` to `end`."""
        spans = self.prompt.spans
        for index in range(bisect_right(spans, start, key=lambda span: span.end), len(spans)):
            if spans[index].start >= end:
                return
            yield spans[index]

    def page_digest(self, page: int) -> bytes:
        """Covers all that shapes a full page's keys and values, and through its parent all earlier pages."""
        while len(self._digests) <= page + 1:
            start = (len(self._digests) - 1) * PAGE_TOKENS
            end = start + PAGE_TOKENS
            digest = hashlib.sha256(self._digests[-1])
            digest.update(array("q", self.token_ids[start:end]))
            digest.update(self.positions(start, end).tobytes())
            for span in self.spans(start, end):
                digest.update(span.unit.digest + array("q", [span.start - span.offset - start]).tobytes())
            self._digests.append(digest.digest())
        return self._digests[page + 1]
