"""Drafts for all of a step's sequences, and counts what was accepted."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat

from foveal.core.outputs import RequestMetrics
from foveal.core.step import Draft, Step
from foveal.scheduler import sequence as scheduled
from foveal.speculative.cost import StepCost
from foveal.speculative.drafter import Drafted, Drafter
from foveal.speculative.sources import Reference
from foveal.structured_outputs.constraint import Constraint

# With less of a step's fixed cost to each sequence, even sure drafts would gain little more than they take.
_FEWEST_FIXED_ROWS = 0.3


@dataclass
class _Answer:
    reference: Reference | None
    matcher: Constraint | None
    metrics: RequestMetrics
    drafter: Drafter | None = None  # made when it is first asked, as a full batch never asks
    last: Sequence[Drafted] = field(default_factory=list)


class Speculator:
    def __init__(self, most_tokens: int) -> None:
        self._most_tokens, self._cost = most_tokens, StepCost()
        self._answers: dict[int, _Answer] = {}

    def add(
        self,
        sequence_id: int,
        reference: Reference | None,
        matcher: Constraint | None,
        metrics: RequestMetrics,
    ) -> None:
        self._answers[sequence_id] = _Answer(reference, matcher, metrics)

    def remove(self, sequence_id: int) -> None:
        self._answers.pop(sequence_id, None)

    def propose(self, decoding: Sequence[scheduled.Sequence]) -> dict[int, list[Draft]]:
        """`decoding` is the sequences that the next step gives a token."""
        if not decoding or (fixed_rows := self._cost.fixed_rows / len(decoding)) < _FEWEST_FIXED_ROWS:
            return {}
        drafts = {}
        for sequence in decoding:
            answer = self._answers[sequence.id]
            answer.drafter = answer.drafter or Drafter(sequence.prompt.token_ids, answer.reference)
            most = min(self._most_tokens, sequence.room_for_drafts)
            answer.last = answer.drafter.propose(sequence.token_ids, most, fixed_rows)
            if token_ids := [each.token_id for each in answer.last]:
                masks = answer.matcher.allowed_after(token_ids) if answer.matcher else repeat(None)
                drafts[sequence.id] = list(map(Draft, token_ids, masks))
        return drafts

    def count(self, sequence_id: int, drafted: int, accepted: int, *, has_prediction: bool) -> None:
        answer = self._answers[sequence_id]
        answer.metrics.num_draft_tokens += drafted
        answer.metrics.num_accepted_draft_tokens += accepted
        if has_prediction:
            predicted = [each.is_from_reference for each in answer.last[:drafted]]
            answer.metrics.num_accepted_prediction_tokens += sum(predicted[:accepted])
            answer.metrics.num_rejected_prediction_tokens += sum(predicted[accepted:])

    def observe(self, step: Step, seconds: float) -> None:
        if (
            step.chunks
            and not step.encode
            and all(len(chunk.token_ids) == 1 + len(chunk.drafts) for chunk in step.chunks)
        ):
            self._cost.observe(sum(len(chunk.token_ids) for chunk in step.chunks), seconds)
