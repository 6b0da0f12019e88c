"""A prompt with holes where its media go, and the tokens that it becomes once they are filled."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from foveal.core.units import Modality
from foveal.errors import CheckpointError, RequestError
from foveal.prompt.processor import MediaPlan, Placed, Processor
from foveal.tokenizer.escapes import SLOT, unescape
from foveal.tokenizer.tokenizer import SLOT_ID, Tokenizer


@dataclass(frozen=True)
class Outline:
    text: str | None  # as the caller or the template wrote it
    holes: Sequence[Modality]
    stretches: Sequence[Any]  # around the holes: escaped text, or ids as given
    add_special_tokens: bool = False

    @classmethod
    def of_text(cls, escaped: str, processor: Processor, *, add_special_tokens: bool) -> Self:
        escaped = processor.preamble + escaped
        modality_of = {marker: kind for kind, markers in processor.markers.items() for marker in markers}
        longest_first = sorted(modality_of, key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})", escaped)
        return cls(
            unescape(escaped), [modality_of[marker] for marker in parts[1::2]], parts[::2], add_special_tokens
        )

    @classmethod
    def of_ids(cls, ids: list[int], processor: Processor, tokenizer: Tokenizer) -> Self:
        markers = [
            (tokenizer.encode(text), kind) for kind, texts in processor.markers.items() for text in texts
        ]
        markers.sort(key=lambda marker: -len(marker[0]))
        holes: list[Modality] = []
        stretches, start = [], 0
        for index, token_id in enumerate(ids):
            for marker, modality in markers:
                if token_id == marker[0] and index >= start and ids[index : index + len(marker)] == marker:
                    holes.append(modality)
                    stretches.append(ids[start:index])
                    start = index + len(marker)
        return cls(None, holes, [*stretches, ids[start:]])

    def check_holes(self, modalities: Sequence[Modality], processor: Processor) -> None:
        holes, items = Counter(self.holes), Counter(modalities)
        for modality, markers in processor.markers.items():
            if holes[modality] != items[modality]:
                raise RequestError(
                    f"The prompt marks {holes[modality]} {modality}s, but {items[modality]} came with it. "
                    f"It needs {markers[0]} once for each, not expanded.",
                    "prompt",
                )

    def without_brackets(self, holes: Sequence[int], processor: Processor, tokenizer: Tokenizer) -> Self:
        """For holes whose items are left out."""
        stretches = list(self.stretches)
        for hole in holes:
            before, after = (
                tokenizer.encode(text) if self.text is None else text
                for text in processor.marker_brackets(self.holes[hole])
            )
            left, right = stretches[hole : hole + 2]
            if before and left[-len(before) :] == before and right[: len(after)] == after:
                stretches[hole : hole + 2] = left[: -len(before)], right[len(after) :]
        return replace(self, stretches=stretches)

    def compact(self, plans: Sequence[MediaPlan | None], tokenizer: Tokenizer) -> list[int]:
        """The prompt's ids, with one for all the pads of a slot. A hole without a plan closes."""
        expansions = [*(expansion(plan) if plan else "" for plan in plans), ""]
        pairs = list(zip(self.stretches, expansions, strict=True))
        if self.text is None:
            return [i for given, text in pairs for i in (*given, *tokenizer.encode(text))]
        # Tokenised whole, as in training: an expansion's ends may merge with their neighbours.
        whole = "".join(f"{stretch}{text}" for stretch, text in pairs)
        return tokenizer.encode(whole, add_special_tokens=self.add_special_tokens)


def padded(
    compact: Sequence[int], plans: Sequence[MediaPlan | None], tokenizer: Tokenizer
) -> tuple[list[int], list[list[Placed]]]:
    """The prompt's ids, and where each item's slots lie."""
    placed: list[list[Placed]] = [[] for _ in plans]
    slots = ((item, slot) for item, plan in enumerate(plans) if plan for slot in plan.slots)
    ids: list[int] = []
    for token_id in compact:
        if token_id != SLOT_ID:
            ids.append(token_id)
            continue
        item, slot = next(slots)
        if (pad := tokenizer.id_of(slot.pad)) is None:
            raise CheckpointError(f"The tokenizer lacks the token {slot.pad}.")
        placed[item].append(Placed(len(ids), slot))
        ids += [pad] * slot.rows
    return ids, placed


def expansion(plan: MediaPlan) -> str:
    return "".join(piece if isinstance(piece, str) else SLOT for piece in plan.pieces)
