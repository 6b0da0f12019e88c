"""Continuous batching. There are no phases: each step moves sequences toward their ends, within budgets."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from foveal.scheduler.ledger import UnitLedger
from foveal.scheduler.pages import PagePool
from foveal.scheduler.sequence import Sequence
from foveal.step import PAGE_TOKENS, Chunk, Draw, Sample, Step, StepResult, UnitRows
from foveal.units import Unit


@dataclass(frozen=True)
class Budgets:
    sequences: int  # running at once
    tokens: int  # in a step
    encode_cost: int  # in a step; its first unit is taken whatever it costs


class Progress(NamedTuple):
    """What a step did for a sequence. If it `ended`, it has been released."""

    sequence: Sequence
    sample: Sample | None = None
    error: str | None = None
    ended: bool = False


@dataclass
class _Draft:
    """A step being planned, and what is left of its budgets."""

    tokens: int
    encode_cost: int
    chunks: list[Chunk] = field(default_factory=list)
    encode: dict[bytes, Unit] = field(default_factory=dict)
    filling: set[bytes] = field(default_factory=set)  # digests of the prompt pages that it computes
    prompt_cut_short: bool = False


class Scheduler:
    """A step that is never committed changes nothing that matters: the next one plans its work again."""

    def __init__(
        self, budgets: Budgets, pages: PagePool, units: UnitLedger, cache_prefixes: bool = True
    ) -> None:
        self.pages = pages
        self.units = units
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # the oldest first
        self._budgets = budgets
        self._cache_prefixes = cache_prefixes

    @property
    def has_appetite(self) -> bool:
        """Whether the next step could start more than the sequences that are waiting."""
        waiting_tokens = sum(len(sequence.token_ids) for sequence in self.waiting)
        return len(self.waiting) < self._budgets.sequences and waiting_tokens < self._budgets.tokens

    def add(self, sequence: Sequence) -> None:
        """Its `max_length` must fit the pool, so that it can always finish alone."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, for every kind of ending. It may be repeated."""
        if sequence.id in self.running:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> Step:
        draft = _Draft(self._budgets.tokens, self._budgets.encode_cost)
        had_room = True
        # Only the newest can still be in its prompt, so streams get their token before it takes the rest.
        for sequence in list(self.running.values()):
            while sequence.id in self.running and not self._grow(sequence):
                self._preempt(self.running[next(reversed(self.running))])
                had_room = False
            if sequence.id in self.running:
                self._advance(sequence, draft)
        while had_room and self.waiting and self._admit(self.waiting[0], draft):
            self._advance(self.waiting.popleft(), draft)
        return Step(list(self.units.evicted), list(draft.encode.values()), draft.chunks)

    def commit(self, step: Step, result: StepResult) -> list[Progress]:
        del self.units.evicted[: len(step.evict)]
        for unit in step.encode:
            if unit.digest not in result.failed_units:
                self.units.mark_encoded(unit)
        return [self._commit_chunk(chunk, result) for chunk in step.chunks]

    def _admit(self, sequence: Sequence, draft: _Draft) -> bool:
        if len(self.running) >= self._budgets.sequences or not draft.tokens or draft.prompt_cut_short:
            return False
        # The last token is always computed, for its logits.
        reusable = (len(sequence.token_ids) - 1) // PAGE_TOKENS if self._cache_prefixes else 0
        hit = self.pages.find(sequence.page_digest(page) for page in range(reusable))
        if len(hit) < reusable and sequence.page_digest(len(hit)) in draft.filling:
            return False  # one step on, that page is a hit too
        if _pages_for(sequence) - len(hit) > self.pages.available - self.pages.count_idle(hit):
            return False
        for page in hit:
            self.pages.hold(page)
        sequence.pages, sequence.computed = hit, len(hit) * PAGE_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running[sequence.id] = sequence
        return self._grow(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        missing = _pages_for(sequence) - len(sequence.pages)
        if missing > self.pages.available:
            return False
        sequence.pages.extend(self.pages.allocate() for _ in range(missing))
        return True

    def _advance(self, sequence: Sequence, draft: _Draft) -> None:
        start, length = sequence.computed, len(sequence.token_ids)
        end, unit_rows = self._claim_units(sequence, start, min(length, start + draft.tokens), draft)
        draft.prompt_cut_short |= end < length
        if end == start:
            return
        draft.tokens -= end - start
        if self._cache_prefixes:
            draft.filling.update(map(sequence.page_digest, range(start // PAGE_TOKENS, end // PAGE_TOKENS)))
        draw = Draw(sequence.sampling, sequence.token_ids, len(sequence.prompt.token_ids))
        draft.chunks.append(
            Chunk(
                sequence_id=sequence.id,
                start=start,
                token_ids=sequence.token_ids[start:end],
                positions=sequence.positions(start, end),
                pages=sequence.pages,
                unit_rows=unit_rows,
                draw=draw if end == length else None,
            )
        )

    def _claim_units(
        self, sequence: Sequence, start: int, end: int, draft: _Draft
    ) -> tuple[int, list[UnitRows]]:
        """Pins the units under the tokens, and ends the chunk before one that is too costly to encode now."""
        unit_rows: list[UnitRows] = []
        for span in sequence.spans(start, end) if start < end else ():
            unit, first = span.unit, max(span.start, start)
            if not self.units.has(unit) and unit.digest not in draft.encode:
                if draft.encode and unit.cost > draft.encode_cost:
                    return first, unit_rows
                draft.encode[unit.digest] = unit
                draft.encode_cost -= unit.cost
                sequence.encoded.add(span)
            if span not in sequence.pinned:
                sequence.pinned.add(span)
                self.units.pin(unit)
            unit_rows.append(
                UnitRows(unit.digest, first - span.start, min(span.end, end) - first, first - start)
            )
        return end, unit_rows

    def _commit_chunk(self, chunk: Chunk, result: StepResult) -> Progress:
        sequence = self.running[chunk.sequence_id]
        if sequence.id in result.failed_sequences:
            self._release(sequence)
            return Progress(sequence, error=result.failed_sequences[sequence.id], ended=True)
        sequence.computed = end = chunk.start + len(chunk.token_ids)
        if self._cache_prefixes:
            for page in range(chunk.start // PAGE_TOKENS, end // PAGE_TOKENS):
                sequence.pages[page] = self.pages.publish(sequence.pages[page], sequence.page_digest(page))
        self._unpin(sequence, before=end)
        if chunk.draw is None:
            return Progress(sequence)
        sample = result.samples[sequence.id]
        sequence.token_ids.append(sample.token_id)
        if ended := len(sequence.token_ids) >= sequence.max_length:
            self._release(sequence)
        return Progress(sequence, sample, ended=ended)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.preemptions += 1
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self._unpin(sequence, before=len(sequence.token_ids))
        self.pages.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def _unpin(self, sequence: Sequence, before: int) -> None:
        for span in sorted(
            (span for span in sequence.pinned if span.end <= before), key=lambda span: span.start
        ):
            sequence.pinned.remove(span)
            self.units.unpin(span.unit)


def _pages_for(sequence: Sequence) -> int:
    return -(-len(sequence.token_ids) // PAGE_TOKENS)
