"""Continuous batching. There are no phases: each step moves sequences toward their ends, within budgets."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from foveal.scheduler.encoder_cache import EncoderCache
from foveal.scheduler.prefix_cache import PrefixCache
from foveal.scheduler.sequence import Sequence
from foveal.step import PAGE_TOKENS, Chunk, Draft, Sample, Step, StepResult, UnitRows
from foveal.units import Unit


@dataclass(frozen=True)
class Budgets:
    sequences: int  # running at once
    tokens: int  # in a step
    encode_cost: int  # in a step; its first unit is taken whatever it costs
    steps: int = 1  # in flight at once, which share the sequences evenly
    runs_ahead: bool = False  # or else each has them all, as the worker hands on the tokens that it draws


Propose: TypeAlias = Callable[[list[Sequence]], Mapping[int, list[Draft]]]
"""From the sequences that a step decodes to drafts for some of them."""


class Progress(NamedTuple):
    """What a step did for a sequence. If it `ended`, it has been released."""

    sequence: Sequence
    samples: Collection[Sample] = ()
    error: str | None = None
    ended: bool = False
    readouts: Collection[Any] = ()
    drafted: int = 0


@dataclass
class _StepPlan:
    """A step being planned, and what is left of its budgets."""

    tokens: int
    encode_cost: int
    sequences: int
    in_flight: Mapping[int, Chunk]  # by sequence; each runs ahead or sits this step out
    may_encode: bool
    chunks: list[Chunk] = field(default_factory=list)
    encode: dict[bytes, Unit] = field(default_factory=dict)

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.tokens = 0 if len(self.chunks) == self.sequences else self.tokens - len(chunk.token_ids)

    def take(self, unit: Unit) -> bool:
        if unit.digest not in self.encode:
            if not self.may_encode or (self.encode and unit.cost > self.encode_cost):
                self.encode_cost = 0  # or smaller units could keep this one waiting
                return False
            self.encode[unit.digest] = unit
            self.encode_cost -= unit.cost
        return True


class Scheduler:
    """A step that is never committed changes nothing that matters: the next one plans its work again.

    Steps run and are committed in the order in which they were planned. So what a sequence lets go of
    while it is in flight can be handed out at once: its next user's step comes after.
    """

    def __init__(
        self, budgets: Budgets, pages: PrefixCache, units: EncoderCache, cache_prefixes: bool = True
    ) -> None:
        self.pages = pages
        self.units = units
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # the oldest first
        self._budgets = budgets
        self._cache_prefixes = cache_prefixes

    @property
    def has_capacity(self) -> bool:
        """Whether the next step could start more than the sequences that are waiting."""
        waiting_tokens = sum(len(sequence.token_ids) for sequence in self.waiting)
        return len(self.waiting) < self._budgets.sequences and waiting_tokens < self._budgets.tokens

    @property
    def depth(self) -> int:
        """The steps that it plans to have in flight."""
        return self._budgets.steps

    def add(self, sequence: Sequence) -> None:
        """Its `max_length` must fit the pool, so that it can always finish alone."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, for every kind of ending. It may be repeated."""
        if sequence.id in self.running:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(
        self,
        prompt_tokens: int | None = None,
        in_flight: Collection[Step] = (),
        propose: Propose | None = None,
    ) -> Step:
        """`prompt_tokens` is all that prompts may take of a step in which another sequence is decoding."""
        had_room = True
        for sequence in list(self.running.values()):
            while sequence.id in self.running and not self._grow(sequence):
                self._preempt(self.running[next(reversed(self.running))])
                had_room = False
        plan = self._new_plan(in_flight)
        for unit in self.units.unfinished.values():  # first, or the worker would drop what it has begun
            plan.take(unit)
        decoding = sum(sequence.is_decoding for sequence in self.running.values())
        if decoding and prompt_tokens is not None:
            plan.tokens = min(plan.tokens, decoding + prompt_tokens)
        for sequence in sorted(self.running.values(), key=lambda sequence: not sequence.is_decoding):
            self._advance(sequence, plan)
        if had_room:
            self._admit_waiting(plan)
            if propose:
                self._add_drafts(plan, propose)
        told = sum(len(step.evict) for step in in_flight)
        return Step(self.units.evicted[told:], list(plan.encode.values()), plan.chunks)

    def commit(self, step: Step, result: StepResult) -> list[Progress]:
        del self.units.evicted[: len(step.evict)]
        for unit in step.encode:
            if unit.digest in result.unfinished_units:
                self.units.mark_unfinished(unit)
            elif unit.digest not in result.failed_units:
                self.units.mark_encoded(unit)
        chunks = {chunk.sequence_id: chunk for chunk in step.chunks if self._is_wanted(chunk)}
        failures = {key: cause for key, cause in result.failed_sequences.items() if key in chunks}
        for key in [key for key in failures if chunks[key].drafts]:  # a wrong draft may be the cause
            self.running[key].may_draft = False
            del failures[key], chunks[key]
        for digest, cause in result.failed_units.items():
            readers = (
                s for s in self.running.values() if any(span.unit.digest == digest for span in s.pinned)
            )
            failures.update((sequence.id, cause) for sequence in readers)
        progress = [self._commit_chunk(chunk, result) for key, chunk in chunks.items() if key not in failures]
        for sequence_id, cause in failures.items():
            progress.append(Progress(self.running[sequence_id], error=cause, ended=True))
            self._release(self.running[sequence_id])
        return progress

    def _new_plan(self, in_flight: Collection[Step]) -> _StepPlan:
        budgets = self._budgets
        sequences = min(len(self.running) + len(self.waiting), budgets.sequences)
        share = sequences if budgets.runs_ahead else -(-sequences // budgets.steps)
        busy = {each.sequence_id: each for step in in_flight for each in step.chunks if self._is_wanted(each)}
        # One step encodes at a time: every rank has a part in it, and the next resumes what it leaves.
        may_encode = not any(step.encode for step in in_flight)
        return _StepPlan(budgets.tokens, budgets.encode_cost if may_encode else 0, share, busy, may_encode)

    def _is_wanted(self, chunk: Chunk) -> bool:
        """Not if its sequence was removed or pre-empted since."""
        sequence = self.running.get(chunk.sequence_id)
        return sequence is not None and sequence.preemptions == chunk.epoch

    def _admit_waiting(self, plan: _StepPlan) -> None:
        """In order, but a sequence that waits for a prefix or for the encoder is passed.

        None starves: those who pass cannot prolong either wait, and nobody passes one that lacks room.
        """
        most, passed, encoder_is_awaited = self._budgets.sequences, 0, False
        while passed < min(len(self.waiting), most) and len(self.running) < most and plan.tokens:
            sequence = self.waiting[passed]
            # The last token is always computed, for its logits.
            reusable = (len(sequence.token_ids) - 1) // PAGE_TOKENS if self._cache_prefixes else 0
            hit = self.pages.find(sequence.page_digest(page) for page in range(reusable))
            if len(hit) < reusable and self._is_coming(len(hit), sequence.page_digest(len(hit))):
                passed += 1
            elif plan.encode_cost <= 0 and self._needs_encoder(sequence, len(hit), encoder_is_awaited):
                passed, encoder_is_awaited = passed + 1, True  # it would only hold pages
            elif self._admit(sequence, hit):
                del self.waiting[passed]
                self._advance(sequence, plan)
            else:
                return

    def _needs_encoder(self, sequence: Sequence, cached_pages: int, counts_unpinned: bool) -> bool:
        """Units beyond a step's tokens are not pinned yet, so they may be evicted before they are read."""
        start = cached_pages * PAGE_TOKENS
        return any(
            not self.units.has(span.unit) or (counts_unpinned and span.start >= start + self._budgets.tokens)
            for span in sequence.spans(start, len(sequence.token_ids))
        )

    def _admit(self, sequence: Sequence, hit: list[int]) -> bool:
        if _pages_for(sequence) - len(hit) > self.pages.available - self.pages.count_idle(hit):
            return False
        for page in hit:
            self.pages.hold(page)
        sequence.pages, sequence.computed = hit, len(hit) * PAGE_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running[sequence.id] = sequence
        return self._grow(sequence)

    def _is_coming(self, page: int, digest: bytes) -> bool:
        """Whether a running sequence is about to compute this page, so that waiting makes it a hit."""
        end = (page + 1) * PAGE_TOKENS
        return any(
            s.computed < end <= len(s.token_ids) and s.page_digest(page) == digest
            for s in self.running.values()
        )

    def _grow(self, sequence: Sequence, drafts: int = 0) -> bool:
        missing = _pages_for(sequence, drafts) - len(sequence.pages)
        if missing > self.pages.available:
            return False
        sequence.pages.extend(self.pages.allocate() for _ in range(missing))
        return True

    def _advance(self, sequence: Sequence, plan: _StepPlan) -> None:
        start, length = sequence.computed, len(sequence.token_ids)
        end = min(self._claim_units(sequence, plan), start + plan.tokens)
        if sequence.id in plan.in_flight:
            self._run_ahead(sequence, plan)
            return
        if end == start:
            return
        unit_rows = [
            UnitRows(span.unit.digest, first - span.start, min(span.end, end) - first, first - start)
            for span in sequence.spans(start, end)
            for first in [max(span.start, start)]
        ]
        plan.add(
            Chunk(
                sequence_id=sequence.id,
                start=start,
                token_ids=sequence.token_ids[start:end],
                positions=sequence.positions(start, end),
                pages=list(sequence.pages),
                unit_rows=unit_rows,
                metadata=sequence.sampling_metadata() if end == length < sequence.max_length else None,
                readouts=sequence.readouts if end == length == len(sequence.prompt.token_ids) else (),
                adapter=sequence.prompt.adapter,
                epoch=sequence.preemptions,
            )
        )

    def _add_drafts(self, plan: _StepPlan, propose: Propose) -> None:
        """Drafts come last, and take only the tokens and the pages that nothing else wants."""
        chunks = {
            chunk.sequence_id: chunk for chunk in plan.chunks if self.running[chunk.sequence_id].is_decoding
        }
        spare = self._budgets.tokens - sum(len(chunk.token_ids) for chunk in plan.chunks)
        for sequence_id, drafts in propose([self.running[key] for key in chunks]).items():
            chunk, sequence = chunks[sequence_id], self.running[sequence_id]
            slots = (len(sequence.pages) + self.pages.available) * PAGE_TOKENS - chunk.end
            chunk.drafts = drafts[: min(spare, slots, sequence.room_for_drafts)]
            chunk.token_ids = [*chunk.token_ids, *(draft.token_id for draft in chunk.drafts)]
            self._grow(sequence, len(chunk.drafts))
            chunk.positions, chunk.pages = sequence.positions(chunk.start, chunk.end), list(sequence.pages)
            spare -= len(chunk.drafts)

    def _run_ahead(self, sequence: Sequence, plan: _StepPlan) -> None:
        """Plans the token after the one that is being drawn. Should that end the answer, this is dropped."""
        flying, start = plan.in_flight[sequence.id], len(sequence.token_ids)
        if not (self._budgets.runs_ahead and plan.tokens and flying.metadata and flying.end == start):
            return
        # A grammar must see each token before the next is drawn.
        if sequence.sampling.params.structured_outputs or start + 1 >= sequence.max_length:
            return
        if start == len(sequence.pages) * PAGE_TOKENS:
            if not self.pages.available:
                return
            sequence.pages.append(self.pages.allocate())
        positions, pages = sequence.positions(start, start + 1), list(sequence.pages)
        metadata = sequence.sampling_metadata(is_ahead=True)
        plan.add(
            Chunk(sequence.id, start, [0], positions, pages, (), metadata, (), flying.adapter, flying.epoch)
        )

    def _claim_units(self, sequence: Sequence, plan: _StepPlan) -> int:
        """Pins the units ahead and has the missing ones encoded. Gives the token where those begin."""
        ready = len(sequence.token_ids)
        for span in sequence.spans(sequence.computed, sequence.computed + self._budgets.tokens):
            if not self.units.has(span.unit):
                ready = min(ready, max(span.start, sequence.computed))
                is_new = span.unit.digest not in plan.encode
                if not plan.take(span.unit):
                    break
                if is_new:
                    sequence.encoded.add(span)
            if span not in sequence.pinned:
                sequence.pinned.add(span)
                self.units.pin(span.unit)
        return ready

    def _commit_chunk(self, chunk: Chunk, result: StepResult) -> Progress:
        sequence = self.running[chunk.sequence_id]
        samples, is_at_the_end = result.samples.get(sequence.id, ()), chunk.end >= len(sequence.token_ids)
        sequence.token_ids += [sample.token_id for sample in samples]
        sequence.computed = len(sequence.token_ids) - 1 if chunk.drafts else chunk.end
        if self._cache_prefixes:
            for page in range(chunk.start // PAGE_TOKENS, sequence.computed // PAGE_TOKENS):
                sequence.pages[page] = self.pages.publish(sequence.pages[page], sequence.page_digest(page))
        self._unpin(sequence, before=sequence.computed)
        if chunk.drafts:  # the pages of those that were wrong
            self.pages.release(sequence.pages[_pages_for(sequence) :])
            del sequence.pages[_pages_for(sequence) :]
        if ended := is_at_the_end and len(sequence.token_ids) >= sequence.max_length:
            self._release(sequence)
        return Progress(
            sequence, samples, None, ended, result.readouts.get(sequence.id, ()), len(chunk.drafts)
        )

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


def _pages_for(sequence: Sequence, drafts: int = 0) -> int:
    return -(-(len(sequence.token_ids) + drafts) // PAGE_TOKENS)
