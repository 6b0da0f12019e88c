"""Fills one step with chunks and units, in the order in which sequences are offered to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from foveal.core.step import PAGE_TOKENS, Chunk, Draft, UnitRows
from foveal.core.units import Unit
from foveal.scheduler.encoder_cache import EncoderCache
from foveal.scheduler.prefix_cache import PrefixCache
from foveal.scheduler.sequence import Sequence
from foveal.scheduler.state_cache import StateCache


@dataclass(frozen=True)
class Budgets:
    sequences: int  # running at once
    tokens: int  # in a step
    encode_cost: int  # in a step; its first unit is taken whatever it costs
    steps: int = 1  # in flight at once, which share the sequences evenly
    runs_ahead: bool = False  # or else each has them all, as the worker hands on the tokens that it draws
    whole_units: bool = False  # no chunk may end within a unit, even if it must exceed `tokens`


Propose: TypeAlias = Callable[[list[Sequence]], Mapping[int, list[Draft]]]
"""From the sequences that a step decodes to drafts for some of them."""


@dataclass
class StepPlan:
    """A step being planned, and what is left of its budgets."""

    _budgets: Budgets
    _pages: PrefixCache
    _units: EncoderCache
    _sequences: int  # that it may have
    _in_flight: Mapping[int, Chunk]  # by sequence; each runs ahead or sits this step out
    _may_encode: bool
    _states: StateCache | None

    def __post_init__(self) -> None:
        self.tokens = self._budgets.tokens
        self.encode_cost = self._budgets.encode_cost if self._may_encode else 0
        self.chunks: list[Chunk] = []
        self.encode: dict[bytes, Unit] = {}
        for unit in self._units.unfinished.values():  # first, or the worker would drop what it has begun
            self._take(unit)

    def advance(self, sequence: Sequence) -> None:
        if not self.tokens:  # nor does it get the encoder, whose rows would only pile up
            return
        start, length = sequence.computed, len(sequence.token_ids)
        end = min(self._claim_units(sequence), start + self.tokens)
        if sequence.id in self._in_flight:
            self._run_ahead(sequence)
            return
        if end == start:
            return
        if self._budgets.whole_units:
            for span in sequence.spans(end - 1, end):
                end = span.start if start < span.start and end < span.end else span.end
        unit_rows = [
            UnitRows(
                span.unit.digest, span.offset + first - span.start, min(span.end, end) - first, first - start
            )
            for span in sequence.spans(start, end)
            for first in [max(span.start, start)]
        ]
        self._add(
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
                states=self._states.plan(sequence, end) if self._states else None,
            )
        )

    def add_drafts(self, running: Mapping[int, Sequence], propose: Propose) -> None:
        """Drafts come last, and take only the tokens and the pages that nothing else wants."""
        chunks = {chunk.sequence_id: chunk for chunk in self.chunks if running[chunk.sequence_id].is_decoding}
        spare = max(0, self._budgets.tokens - sum(len(chunk.token_ids) for chunk in self.chunks))
        for sequence_id, drafts in propose([running[key] for key in chunks]).items():
            chunk, sequence = chunks[sequence_id], running[sequence_id]
            slots = (len(sequence.pages) + self._pages.available) * PAGE_TOKENS - chunk.end
            chunk.drafts = drafts[: min(spare, slots, sequence.room_for_drafts)]
            if self._states:  # any row's state may be the one to go on from
                chunk.drafts = chunk.drafts[: self._states.spare]
                ends = [chunk.end + 1 + index for index in range(len(chunk.drafts))]
                chunk.states = self._states.save_also(sequence, ends)
            chunk.token_ids = [*chunk.token_ids, *(draft.token_id for draft in chunk.drafts)]
            self._pages.extend(sequence.pages, sequence.pages_needed(len(chunk.drafts)))
            chunk.positions, chunk.pages = sequence.positions(chunk.start, chunk.end), list(sequence.pages)
            spare -= len(chunk.drafts)

    def _run_ahead(self, sequence: Sequence) -> None:
        """Plans the token after the one that is being drawn. Should that end the answer, this is dropped."""
        flying, start = self._in_flight[sequence.id], len(sequence.token_ids)
        if not (self._budgets.runs_ahead and flying.metadata and flying.end == start):
            return
        params = sequence.sampling.params  # a grammar or a ban must see each token before the next is drawn
        if params._is_constrained or start + 1 >= sequence.max_length:
            return
        if start == len(sequence.pages) * PAGE_TOKENS:
            if not self._pages.available:
                return
            sequence.pages.append(self._pages.allocate())
        positions, pages = sequence.positions(start, start + 1), list(sequence.pages)
        metadata = sequence.sampling_metadata(is_ahead=True)
        self._add(
            Chunk(sequence.id, start, [0], positions, pages, (), metadata, (), flying.adapter, flying.epoch)
        )

    def _claim_units(self, sequence: Sequence) -> int:
        """Pins the units ahead and has the missing ones encoded. Gives the token where those begin."""
        ready = len(sequence.token_ids)
        for span in sequence.spans(sequence.computed, sequence.computed + self._budgets.tokens):
            if not self._units.has(span.unit):
                ready = min(ready, max(span.start, sequence.computed))
                is_new = span.unit.digest not in self.encode
                if not self._take(span.unit):
                    break
                if is_new:
                    sequence.encoded.add(span)
            if span not in sequence.pinned:
                sequence.pinned.add(span)
                self._units.pin(span.unit)
        return ready

    def _add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        is_full = len(self.chunks) == self._sequences
        self.tokens = 0 if is_full else max(0, self.tokens - len(chunk.token_ids))

    def _take(self, unit: Unit) -> bool:
        if unit.digest not in self.encode:
            if not self._may_encode or (self.encode and unit.cost > self.encode_cost):
                self.encode_cost = 0  # or smaller units could keep this one waiting
                return False
            self.encode[unit.digest] = unit
            self.encode_cost -= unit.cost
        return True
