"""Fits a prompt's media into the context, from probed sizes alone."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from foveal.core.units import Unit
from foveal.errors import PromptTooLongError, RequestError, naming, too_long
from foveal.media.video import Video
from foveal.prompt.embeddings import EmbeddedImage
from foveal.prompt.frames import FrameChoice
from foveal.prompt.image_limit import within_default_limit
from foveal.prompt.items import Item
from foveal.prompt.placeholders import Outline, expansion, padded
from foveal.prompt.processor import Clip, MediaPlan, Placed, Processor
from foveal.prompt.size_limits import ALWAYS_COUNTED, check_characters
from foveal.prompt.truncation import Truncation, truncated
from foveal.tokenizer.tokenizer import Tokenizer

_SEAM_TOKENS = 2  # an expansion may tokenise differently beside its neighbours than alone
_SAFE_MARGIN = 32 * _SEAM_TOKENS  # with this much to spare for each item, the parts need no counting


@dataclass(frozen=True)
class FitOptions:
    """What the caller wants kept free for the answer, and what may be cut to make that room."""

    max_tokens: int | None = 1  # 0 if there is to be no answer
    drop_oldest_media: bool = False
    only_counting: bool = False  # the prompt will not run, so it may exceed the context
    truncation: Truncation | None = None


@dataclass(frozen=True)
class PlannedItem:
    item: Item
    plan: MediaPlan
    tokenizer: Tokenizer
    clip: Clip | None = None
    choice: FrameChoice | None = None
    dropped: bool = False

    @cached_property
    def tokens(self) -> int:
        """Of its expansion alone."""
        pads = sum(slot.rows - 1 for slot in self.plan.slots)
        return len(self.tokenizer.encode(expansion(self.plan))) + pads

    @property
    def is_flexible(self) -> bool:
        return self.choice is not None and self.choice.is_flexible


class SlidingVideo(Video):
    """One of a series of overlapping windows, which keeps units from the window before it."""

    outlived: frozenset[bytes] = frozenset()  # the units of the last window that this one lacks

    @abstractmethod
    def units(
        self, entry: PlannedItem, processor: Processor, cut: Callable[[MediaPlan], list[Unit]]
    ) -> list[Unit]: ...


@dataclass(frozen=True)
class Layout:
    """A prompt's exact tokens. Nothing has been decoded."""

    outline: Outline
    fit: FitOptions
    items: Sequence[PlannedItem]
    token_ids: list[int]
    placed: Sequence[Sequence[Placed]]  # for each item


@dataclass(frozen=True)
class ContextFitter:
    tokenizer: Tokenizer
    processor: Processor
    max_length: int

    def lay_out(self, outline: Outline, items: Sequence[Item], fit: FitOptions) -> Layout:
        check_characters(len(outline.text or ""), self.max_length)
        limit = max(self.max_length, ALWAYS_COUNTED) if fit.only_counting else self.max_length
        limit += fit.max_tokens == 0
        planned = [self._plan(item) for item in items]
        # A caller who allows a very long answer does not mean to give up the media for it.
        answer = min(
            self.max_length if fit.max_tokens is None else fit.max_tokens, max(1, self.max_length // 8)
        )
        budget = self.max_length - answer
        if (truncation := fit.truncation) and truncation.tokens < 0:
            left = 0 if fit.max_tokens is None else self.max_length - fit.max_tokens
            truncation = truncation._replace(tokens=left if left > 0 else budget)
        budget = min(budget, truncation.tokens) if truncation else budget
        kept, filled = outline, self._fill(outline, planned, limit)
        can_shrink = fit.drop_oldest_media or any(entry.is_flexible for entry in planned)
        if items and can_shrink and (not filled or len(filled[0]) + _SAFE_MARGIN * len(items) > budget):
            kept, planned = self._shrink(outline, planned, budget, fit.drop_oldest_media)
            filled = self._fill(kept, planned, limit)
        if truncation and truncation.tokens < (min(limit, len(filled[0])) if filled else limit):
            planned, filled = self._truncate(kept, planned, truncation)
        if not filled:
            raise self._too_long(self._text_tokens(kept) + _tokens(planned), planned)
        token_ids, placed = filled
        if not token_ids:
            raise RequestError("The prompt is empty.", "prompt")
        if len(token_ids) >= limit:
            raise self._too_long(len(token_ids), planned)
        return Layout(outline, fit, planned, token_ids, placed)

    def _fill(
        self, outline: Outline, planned: Sequence[PlannedItem], limit: int
    ) -> tuple[list[int], list[list[Placed]]] | None:
        """None if the pads alone reach the limit. They are not written out then: there could be billions."""
        plans = _plans(planned)
        pads = sum(slot.rows for plan in plans if plan for slot in plan.slots)
        return padded(outline.compact(plans, self.tokenizer), plans, self.tokenizer) if pads < limit else None

    def _truncate(
        self, outline: Outline, planned: Sequence[PlannedItem], truncation: Truncation
    ) -> tuple[list[PlannedItem], tuple[list[int], list[list[Placed]]]]:
        compact, plans = truncated(outline, _plans(planned), truncation, self.processor, self.tokenizer)
        if not compact and truncation.spared:
            raise RequestError(
                f"The instruction and any query leave nothing of {truncation.tokens} tokens for the "
                "document, and no image or video is cut. Raise truncate_prompt_tokens.",
                "truncate_prompt_tokens",
            )
        if not compact:
            raise RequestError(
                f"Nothing of the prompt is left in {truncation.tokens} tokens, as no image or video is cut. "
                "Raise truncate_prompt_tokens, or send a smaller one.",
                "truncate_prompt_tokens",
            )
        left = [replace(entry, dropped=plan is None) for entry, plan in zip(planned, plans, strict=True)]
        return left, padded(compact, plans, self.tokenizer)

    def _shrink(
        self, outline: Outline, wanted: list[PlannedItem], budget: int, may_drop: bool
    ) -> tuple[Outline, list[PlannedItem]]:
        """Thins videos, and then drops the oldest items, as far as `budget` tokens demand."""
        left = budget - self._text_tokens(outline)
        planned = self._thin_videos(wanted, left)
        if may_drop and (count := _oldest_to_drop(planned, left)):
            outline = outline.without_brackets(range(count), self.processor, self.tokenizer)
            # Videos take back the room that this frees.
            planned = [replace(entry, dropped=True) for entry in wanted[:count]]
            planned += self._thin_videos(wanted[count:], budget - self._text_tokens(outline))
        return outline, planned

    def _text_tokens(self, outline: Outline) -> int:
        return len(outline.compact([None] * len(outline.holes), self.tokenizer))

    def _plan(self, item: Item, frame_ceiling: int | None = None) -> PlannedItem:
        choice = clip = None
        with naming(item.modality, item.ordinal):
            if isinstance(item.media, Video):
                choice = FrameChoice(item.media, item.options, self.processor)
                clip = choice.clip(frame_ceiling)
            plan = self._media_plan(item, clip)
            if item.low_options is not None:
                low = replace(item, options=item.low_options, low_options=None)
                if _cost(low_plan := self._media_plan(low, clip)) < _cost(plan):
                    item, plan = low, low_plan
            plan = within_default_limit(item, plan, self.processor)
            if isinstance(item.media, EmbeddedImage):
                item.media.check_rows(sum(slot.rows for slot in plan.slots))
        return PlannedItem(item, plan, self.tokenizer, clip, choice)

    def _media_plan(self, item: Item, clip: Clip | None) -> MediaPlan:
        if not isinstance(item.media, Video):
            return self.processor.plan_image(item.media, item.options, item.ordinal)
        assert clip
        plan = self.processor.plan_video(replace(clip, ordinal=item.ordinal), item.options)
        return replace(plan, notes=(*clip.notes, *plan.notes))

    def _thin_videos(self, planned: list[PlannedItem], left: int) -> list[PlannedItem]:
        """Videos whose frames the caller left open share what the rest leave, the shortest first."""
        if _tokens(planned) <= left:
            return planned
        planned = list(planned)
        flexible = [index for index, entry in enumerate(planned) if entry.is_flexible]
        left -= _tokens(planned) - sum(planned[index].tokens - _SEAM_TOKENS for index in flexible)
        for done, index in enumerate(sorted(flexible, key=lambda index: planned[index].tokens)):
            planned[index] = self._thinned(planned[index], left // (len(flexible) - done))
            left -= planned[index].tokens
        return planned

    def _thinned(self, entry: PlannedItem, tokens: int) -> PlannedItem:
        assert entry.clip
        wanted, step = len(entry.clip.indices), self.processor.frames_per_unit
        counts = range(step, wanted, step)
        if entry.tokens <= tokens or not counts:
            return entry
        fitting = bisect_right(counts, tokens, key=lambda count: self._plan(entry.item, count).tokens)
        thinned = self._plan(entry.item, counts[max(0, fitting - 1)])
        assert thinned.clip
        note = f"{len(thinned.clip.indices)} frames are used instead of {wanted}, to fit the context"
        return replace(thinned, plan=replace(thinned.plan, notes=(*thinned.plan.notes, note)))

    def _too_long(self, total: int, planned: Sequence[PlannedItem]) -> PromptTooLongError:
        kept = [entry for entry in planned if not entry.dropped]
        shares = [
            f"text {total - _tokens(kept)}",
            *(f"{entry.item.name}: {entry.tokens}" for entry in kept[:32]),
        ]
        shares += [f"{len(kept) - 32} more items: {_tokens(kept[32:])}"] if kept[32:] else []
        advice = "Shorten the text"
        if kept:
            remedies = ["num_frames or fps"] if any(entry.clip for entry in kept) else []
            if self.processor.size_hint_covers_video or not all(entry.clip for entry in kept):
                remedies.append(self.processor.size_hint)
            advice += f", send fewer items, or in mm_processor_kwargs lower {', or '.join(remedies)}"
        taken = f"it takes {total} tokens ({', '.join(shares)}), and an answer needs at least 1"
        return too_long(self.max_length, f"{taken}. {advice}")


def _plans(planned: Sequence[PlannedItem]) -> list[MediaPlan | None]:
    return [None if entry.dropped else entry.plan for entry in planned]


def _oldest_to_drop(planned: Sequence[PlannedItem], left: int) -> int:
    """How many must go for the rest to fit. The newest always stays."""
    count, excess = 0, _tokens(planned) - left
    while excess > 0 and count < len(planned) - 1:
        count, excess = count + 1, excess - planned[count].tokens
    return count


def _cost(plan: MediaPlan) -> int:
    return sum(slot.cost for slot in plan.slots)


def _tokens(planned: Sequence[PlannedItem]) -> int:
    return sum(entry.tokens for entry in planned if not entry.dropped)
