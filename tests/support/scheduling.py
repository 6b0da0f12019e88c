"""Drives the scheduler against a worker that keeps hashes where a real one keeps keys and values.

Each slot's hash covers all the slots before it, so a wrong page, position or unit row anywhere changes
every later token.
"""

import zlib

import numpy as np

from foveal import SamplingParams
from foveal.core.step import PAGE_TOKENS, Sample, Sampling, StepResult
from foveal.core.units import Prompt, Span, Unit
from foveal.scheduler.encoder_cache import EncoderCache
from foveal.scheduler.prefix_cache import PrefixCache
from foveal.scheduler.scheduler import Scheduler
from foveal.scheduler.sequence import Sequence
from foveal.scheduler.state_cache import StateCache
from foveal.scheduler.step_plan import Budgets

PAD = 9
_SAMPLING = Sampling(SamplingParams(), 0)


def unit_of(number, rows):
    return Unit.of(np.zeros((1, 1, 1, 3), np.uint8), rows, rows, str(number).encode())


UNITS = [unit_of(f"shared {i}", rows) for i, rows in enumerate([5, 5, 16, 23])]


def prompt_of(*pieces, salt=b""):
    """From units, and lists of token ids."""
    ids, spans = [], []
    for piece in pieces:
        if isinstance(piece, Unit):
            spans.append(Span(len(ids), piece))
        ids += [PAD] * piece.rows if isinstance(piece, Unit) else piece
    return Prompt(
        tuple(ids), np.arange(len(ids))[None], tuple(spans), salt, None, tuple(span.end for span in spans)
    )


def sequence_of(sequence_id, prompt, new_tokens=1, call=None, priority=0):
    return Sequence(sequence_id, prompt, _SAMPLING, len(prompt.token_ids) + new_tokens, (), call, priority)


def scheduler_of(
    pages=64,
    rows=100,
    sequences=8,
    tokens=1000,
    encode_cost=1000,
    cache=True,
    depth=1,
    ahead=False,
    states=0,
    whole=False,
):
    budgets = Budgets(sequences, tokens, encode_cost, depth, ahead and not states, whole)
    slots = StateCache(states, cache) if states else None
    return Scheduler(budgets, PrefixCache(pages), EncoderCache(rows), cache, slots)


class HashingWorker:
    def __init__(self):
        self.slots, self.units, self.drawn, self.states = {}, {}, {}, {}

    def execute(self, step, failing_units=(), failing_sequences=(), out_of_time=False):
        result = StepResult()
        for digest in step.evict:
            self.units.pop(digest, None)
        for unit in step.encode:
            if unit in failing_units:
                result.failed_units[unit.digest] = "unit"
            elif out_of_time:
                result.unfinished_units.add(unit.digest)
            else:
                self.units[unit.digest] = unit
        for chunk in step.chunks:
            if chunk.sequence_id in failing_sequences:
                result.failed_sequences[chunk.sequence_id] = "failed"
                self.drawn.pop((chunk.sequence_id, chunk.end), None)
                continue
            inputs = list(chunk.token_ids)
            if chunk.metadata and chunk.metadata.is_ahead:
                if (chunk.sequence_id, chunk.start) not in self.drawn:  # the step before failed
                    continue
                inputs = [self.drawn.pop((chunk.sequence_id, chunk.start))]
            for digest, offset, length, at in chunk.unit_rows:
                assert offset + length <= self.units[digest].rows
                inputs[at : at + length] = [(digest, offset + row) for row in range(length)]
            slots = [
                (chunk.pages[i // PAGE_TOKENS], i % PAGE_TOKENS) for i in range(chunk.start + len(inputs))
            ]
            state = zlib.crc32(b"".join(self.slots[slot] for slot in slots[: chunk.start]))
            tokens, saves = [], dict(chunk.states.saves if chunk.states else ())
            if chunk.states:
                assert chunk.states.source not in saves.values()
                assert state == (self.states[chunk.states.source] if chunk.start else 0)
            for slot, value, position in zip(slots[chunk.start :], inputs, chunk.positions[0], strict=True):
                self.slots[slot] = repr((state, value, int(position))).encode()
                state = zlib.crc32(self.slots[slot], state)
                tokens.append(state % 1000)
                if chunk.start + len(tokens) in saves:
                    self.states[saves[chunk.start + len(tokens)]] = state
            if chunk.metadata:
                rows = [Sample(tokens[len(row.token_ids) - 1]) for row in chunk.to_sample()]
                result.samples[chunk.sequence_id] = chunk.kept(rows)
                self.drawn[chunk.sequence_id, chunk.end] = tokens[-1]
        return result


def run(scheduler, *sequences, worker=None):
    worker, steps = worker or HashingWorker(), []
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.running or scheduler.waiting:
        steps.append(scheduler.schedule())
        scheduler.commit(steps[-1], worker.execute(steps[-1]))
    return steps
