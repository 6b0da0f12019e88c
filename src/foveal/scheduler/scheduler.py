"""Continuous batching. There are no phases: each step moves sequences toward their ends, within budgets."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from foveal.core.step import PAGE_TOKENS, Chunk, Sample, Step, StepResult
from foveal.scheduler.encoder_cache import EncoderCache
from foveal.scheduler.fair_queue import FairQueue, Wait
from foveal.scheduler.prefix_cache import PrefixCache
from foveal.scheduler.sequence import Sequence
from foveal.scheduler.state_cache import StateCache
from foveal.scheduler.step_plan import Budgets, Propose, StepPlan

# Those that pass a sequence which lacks pages may hold this share of its size. They may lose that work to it.
_PASSERS_SHARE = 1 / 8
_PAGES_WORTH_A_SNAPSHOT = 4  # of a shared prefix that had to be computed again for want of one


class Progress(NamedTuple):
    """What a step did for a sequence. If it `ended`, it has been released."""

    sequence: Sequence
    samples: Collection[Sample] = ()
    error: str | None = None
    ended: bool = False
    readouts: Collection[Any] = ()
    drafted: int = 0


class Scheduler:
    """A step that is never committed changes nothing that matters: the next one plans its work again.

    Steps run and are committed in the order in which they were planned. So what a sequence lets go of
    while it is in flight can be handed out at once: its next user's step comes after.
    """

    def __init__(
        self,
        budgets: Budgets,
        pages: PrefixCache,
        units: EncoderCache,
        cache_prefixes: bool = True,
        states: StateCache | None = None,
    ) -> None:
        """`states` is for a model with recurrent layers."""
        self.states = states
        self.pages = pages
        self.units = units
        self._queue = FairQueue()
        self.waiting, self.running = self._queue.waiting, self._queue.running  # by id
        self._budgets = budgets
        self._cache_prefixes = cache_prefixes
        # Counted apart for steps in which the encoder is free, or those might all fall on one order's turns.
        self._turns = Counter[bool]()

    @property
    def has_capacity(self) -> bool:
        """Whether the next step could start more than the sequences that are waiting."""
        waiting_tokens = sum(len(sequence.token_ids) for sequence in self.waiting.values())
        return len(self.waiting) < self._budgets.sequences and waiting_tokens < self._budgets.tokens

    @property
    def depth(self) -> int:
        """The steps that it plans to have in flight."""
        return self._budgets.steps

    def add(self, sequence: Sequence) -> None:
        """Its `max_length` must fit the pool, so that it can always finish alone."""
        self._queue.add(sequence)
        self.units.drop(sequence.prompt.outlived)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, for every kind of ending. It may be repeated."""
        self._queue.remove(sequence)
        self._release(sequence)

    def schedule(
        self,
        prompt_tokens: int | None = None,
        in_flight: Collection[Step] = (),
        propose: Propose | None = None,
    ) -> Step:
        """`prompt_tokens` is all that prompts may take of a step in which another sequence is decoding."""
        had_room = True
        for sequence in list(self.running.values()):
            needed = sequence.pages_needed()
            while sequence.id in self.running and not self.pages.extend(sequence.pages, needed):
                self._preempt(self._queue.next_to_preempt())
                had_room = False
        waits = self._admit_fair_shares() if self.waiting and self._queue.is_contested else []
        plan = self._new_plan(in_flight)
        decoding = [sequence for sequence in self.running.values() if sequence.is_decoding]
        if decoding and prompt_tokens is not None:
            plan.tokens = min(plan.tokens, len(decoding) + prompt_tokens)
        for sequence in decoding:
            plan.advance(sequence)
        if plan.tokens and len(decoding) < len(self.running):
            self._advance_prompts(plan, waits)
        if had_room:
            self._admit_to_fill(plan)
            if propose:
                plan.add_drafts(self.running, propose)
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
            self.remove(self.running[sequence_id])
        return progress

    @property
    def _slots(self) -> int:
        """No more than a step's tokens, so that decoding always leaves one for a running prompt."""
        slots = min(self._budgets.sequences, self._budgets.tokens)
        return min(slots, self.states.most_sequences) if self.states else slots

    def _new_plan(self, in_flight: Collection[Step]) -> StepPlan:
        budgets = self._budgets
        sequences = min(len(self.running) + len(self.waiting), self._slots)
        share = sequences if budgets.runs_ahead else -(-sequences // budgets.steps)
        busy = {each.sequence_id: each for step in in_flight for each in step.chunks if self._is_wanted(each)}
        # One step encodes at a time: every rank has a part in it, and the next resumes what it leaves.
        may_encode = not any(step.encode for step in in_flight)
        return StepPlan(budgets, self.pages, self.units, share, busy, may_encode, self.states)

    def _is_wanted(self, chunk: Chunk) -> bool:
        """Not if its sequence was removed or pre-empted since."""
        sequence = self.running.get(chunk.sequence_id)
        return sequence is not None and sequence.preemptions == chunk.epoch

    def _advance_prompts(self, plan: StepPlan, waits: Collection[Wait]) -> None:
        is_encoder_free = plan.encode_cost > 0 and not plan.encode
        prompts = (sequence for sequence in self.running.values() if not sequence.is_decoding)
        for sequence in self._queue.prompts_in_order(prompts, self._turns[is_encoder_free], waits):
            plan.advance(sequence)
        self._turns[is_encoder_free] += 1

    def _admit_fair_shares(self) -> list[Wait]:
        """Starts a step's worth of each request's prompts, so that all contend for tokens and the encoder.

        One that lacks pages is not delayed by those that pass it, since it pre-empts them when that suffices.
        """
        waits, spare, is_blocked = [], self.pages.size, False
        for sequence in self._queue.next_to_start(2 * self._slots, self._budgets.tokens):
            if is_blocked and sequence.pages_needed() > spare:
                continue
            hit, provider = self._find_prefix(sequence)
            if provider:
                waits.append(Wait(sequence, provider, len(sequence.token_ids) - len(hit) * PAGE_TOKENS))
            elif self._make_room(sequence, hit):
                self._admit(sequence, hit)
                spare -= len(sequence.pages)
            elif len(self.running) >= self._slots:
                break
            elif not is_blocked:
                lent = sum(len(each.pages) for each in self._queue.passers_of(sequence))
                spare, is_blocked = int(sequence.pages_needed() * _PASSERS_SHARE) - lent, True
        return waits

    def _admit_to_fill(self, plan: StepPlan) -> None:
        """Starts more while the step has tokens left, but none that would only hold pages."""
        if not (self.waiting and plan.tokens and len(self.running) < self._slots):
            return
        for sequence in self._queue.next_to_start(self._slots):
            hit, provider = self._find_prefix(sequence)
            if not provider and self._pages_lacking(sequence, hit) > 0:
                return
            spans = sequence.spans(len(hit) * PAGE_TOKENS, len(sequence.token_ids))
            if provider or (plan.encode_cost <= 0 and not all(self.units.has(span.unit) for span in spans)):
                continue
            self._admit(sequence, hit)
            plan.advance(sequence)
            if not plan.tokens or len(self.running) >= self._slots:
                return

    def _find_prefix(self, sequence: Sequence) -> tuple[list[int], Sequence | None]:
        """Its cached pages, and a running sequence that is about to add to them, if there is one."""
        may_reuse = self._cache_prefixes or sequence.preemptions
        # The last token is always computed, for its logits.
        reusable = (len(sequence.token_ids) - 1) // PAGE_TOKENS if may_reuse else 0
        hit = self.pages.find(sequence.page_digest(page) for page in range(reusable))
        usable = self.states.last_snapshot(sequence, len(hit)) if self.states else len(hit)
        if len(hit) - usable >= _PAGES_WORTH_A_SNAPSHOT:
            sequence.branches.add(len(hit))
        for other in self.running.values() if self._cache_prefixes else ():
            ends = [len(hit) + 1] if len(hit) < reusable else []
            if usable < len(hit):
                ends += [end for end in other.branches if usable < end <= len(hit)]
            for end in ends:
                is_ahead = other.computed < end * PAGE_TOKENS <= len(other.token_ids)
                if is_ahead and other.page_digest(end - 1) == sequence.page_digest(end - 1):
                    return hit[:usable], other
        return hit[:usable], None

    def _pages_lacking(self, sequence: Sequence, hit: list[int]) -> int:
        return sequence.pages_needed() - len(hit) - self.pages.available + self.pages.count_idle(hit)

    def _make_room(self, sequence: Sequence, hit: list[int]) -> bool:
        """Pre-empts as few as will let it start, and none if all that must yield to it would be too few."""
        lacking = self._pages_lacking(sequence, hit)
        if lacking <= 0 and len(self.running) < self._slots:
            return True
        victims, released, shared = [], Counter[int](), set(hit)
        for victim in self._queue.yielding_to(sequence, self._is_being_encoded):
            victims.append(victim)
            released.update(own := [page for page in victim.pages if page not in shared])
            lacking -= sum(released[page] == self.pages.holders(page) for page in own)
            if lacking <= 0:
                for each in victims:
                    self._preempt(each)
                return True
        return False

    def _is_being_encoded(self, sequence: Sequence) -> bool:
        return any(span.unit.digest in self.units.unfinished for span in sequence.pinned)

    def _admit(self, sequence: Sequence, hit: list[int]) -> None:
        for page in hit:
            self.pages.hold(page)
        sequence.pages, sequence.computed = hit, len(hit) * PAGE_TOKENS
        if self.states:
            self.states.resume(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.pages.extend(sequence.pages, sequence.pages_needed())
        self._queue.start(sequence)

    def _commit_chunk(self, chunk: Chunk, result: StepResult) -> Progress:
        sequence = self.running[chunk.sequence_id]
        samples, is_at_the_end = result.samples.get(sequence.id, ()), chunk.end >= len(sequence.token_ids)
        sequence.token_ids += [sample.token_id for sample in samples]
        sequence.computed = len(sequence.token_ids) - 1 if chunk.drafts else chunk.end
        if self._cache_prefixes:
            self._publish(sequence, chunk.start)
        if self.states:
            self.states.commit(sequence)
        self._unpin(sequence, before=sequence.computed)
        if chunk.drafts:  # the pages of those that were wrong
            self.pages.release(sequence.pages[sequence.pages_needed() :])
            del sequence.pages[sequence.pages_needed() :]
        if ended := is_at_the_end and len(sequence.token_ids) >= sequence.max_length:
            self.remove(sequence)
        return Progress(
            sequence, samples, None, ended, result.readouts.get(sequence.id, ()), len(chunk.drafts)
        )

    def _publish(self, sequence: Sequence, start: int) -> None:
        end = int(min(sequence.computed, sequence.prompt.reusable))
        for page in range(start // PAGE_TOKENS, end // PAGE_TOKENS):
            sequence.pages[page] = self.pages.publish(sequence.pages[page], sequence.page_digest(page))

    def _preempt(self, sequence: Sequence) -> None:
        """It will compute again only its last page, and those that others have needed meanwhile."""
        if not self._cache_prefixes:
            self._publish(sequence, 0)
        self._queue.put_back(sequence)
        self._release(sequence)
        sequence.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self._unpin(sequence, before=len(sequence.token_ids))
        self.pages.release(sequence.pages)
        if self.states:
            self.states.release(sequence)
        sequence.pages, sequence.computed = [], 0

    def _unpin(self, sequence: Sequence, before: int) -> None:
        for span in sorted(
            (span for span in sequence.pinned if span.end <= before), key=lambda span: span.start
        ):
            sequence.pinned.remove(span)
            self.units.unpin(span.unit)
