"""A request's way to the scheduler: plan it from probed sizes, then decode only what the plan takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from foveal.core.lora import Adapter
from foveal.core.outputs import MediaReport
from foveal.core.units import Prompt, Span, Unit
from foveal.errors import RequestError, at, naming
from foveal.media.image import Image, open_image
from foveal.media.page_text import PageBudget, page_text
from foveal.media.pages import Page, SentPage, images_in_file
from foveal.media.pixels import WHITE, checked_colour
from foveal.media.video import FramesLost, Video, open_video
from foveal.prompt.embeddings import EmbeddedImage, Precomputed
from foveal.prompt.files import File
from foveal.prompt.inputs import DEFAULT_ITEM_LIMIT, Contents, InputReader, Inputs, PromptSettings
from foveal.prompt.items import BACKGROUND, Attachment, Item, layered, unstacked
from foveal.prompt.layout import ContextFitter, FitOptions, Layout, PlannedItem, SlidingVideo
from foveal.prompt.media_limits import check_media_limits
from foveal.prompt.placeholders import expansion
from foveal.prompt.processor import MediaPlan, Options, Placed, Processor
from foveal.prompt.processor_cache import ProcessorCache
from foveal.prompt.size_limits import check_characters
from foveal.tokenizer.escapes import SLOT
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.utils.notices import notice_once

Opened: TypeAlias = dict[tuple[int, object], Any]
"""Images, videos and files' pages, by a source's id and how it is read. A source that the prompts of one
call share is held once."""


@dataclass(frozen=True)
class Planned:
    layout: Layout
    salt: bytes


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    text: str | None
    media: Sequence[MediaReport]  # `cached` is for the engine to fill in


class Planner:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, processor: Processor, settings: PromptSettings) -> None:
        self.tokenizer, self.processor, self.settings = tokenizer, processor, settings
        self.reader = InputReader(tokenizer, processor, settings)
        self.processor_cache = ProcessorCache(settings.processor_cache_bytes)
        self._fitter = ContextFitter(self.tokenizer, processor, settings.max_length)

    def plan(self, inputs: Inputs, fit: FitOptions, opened: Opened) -> Planned:
        settings, (attachments, contents) = self.settings, self._with_pages(inputs, fit, opened)
        outline = inputs.outline(contents)
        attachments = unstacked(attachments, outline.holes.count("image"), settings.unit_width)
        self.reader.check_counts(attachments)
        outline.check_holes([attachment.modality for attachment in attachments], self.processor)
        items: list[Item] = []
        by_kind = {kind: [each for each in attachments if each.modality == kind] for kind in {*outline.holes}}
        ordinals = {kind: count() for kind in by_kind}
        for modality in outline.holes:
            of_its_kind, ordinal = by_kind[modality], next(ordinals[modality])
            wider = [
                layer.for_item(modality, ordinal, len(of_its_kind))
                for layer in (settings.media_options, *inputs.media)
            ]
            with naming(modality, ordinal):
                items.append(self._item(of_its_kind[ordinal], ordinal, wider, opened))
        if fit.truncation and (spared := inputs.spared):
            spared_outline = spared.outline(contents[: len(spared.attachments)])
            fit = replace(fit, truncation=fit.truncation._replace(spared=spared_outline))
        layout = self._fitter.lay_out(outline, items, fit)
        if self.processor.has_text_tower and items and len(layout.token_ids) > 1:
            raise RequestError(
                "This model embeds one picture or one text at a time. Send each as an input of its own.",
                "prompt",
            )
        if max(layout.token_ids) >= settings.vocab_size:
            token = self.tokenizer.token_of(max(layout.token_ids))
            raise RequestError(f"The tokenizer knows {token}, but the model's embedding does not.", "prompt")
        if settings.caps_media_options:
            check_media_limits(layout, settings.media_options, self.processor)
        return Planned(layout, inputs.salt)

    def prepare(self, planned: Planned, adapter: Adapter | None) -> Prepared:
        """Decodes, resizes and hashes the media."""
        layout = planned.layout
        spans: list[Span] = []
        for entry, placed in zip(layout.items, layout.placed, strict=True):
            try:
                units = [] if entry.dropped else self._units(entry, planned.salt, adapter)
            except FramesLost as lost:  # the prompt may state the frames' times, so it is laid out again
                items = [replace(e.item, media=lost.video) if e is entry else e.item for e in layout.items]
                again = self._fitter.lay_out(layout.outline, items, layout.fit)
                return self.prepare(Planned(again, planned.salt), adapter)
            spans += _spans(placed, units)
        if self.processor.has_text_tower and not spans:  # The last token's row is the one that is pooled.
            arrays, cost = self.processor.plan_text(layout.token_ids, self.tokenizer)
            spans = [Span(len(layout.token_ids) - 1, Unit.of(arrays, 1, cost, planned.salt, adapter))]
        positions = self.processor.prompt_positions(layout.token_ids, layout.placed)
        branches = self._branches(layout)
        prompt = Prompt(tuple(layout.token_ids), positions, tuple(spans), planned.salt, adapter, branches)
        for entry in layout.items:
            if isinstance(video := entry.item.media, SlidingVideo):  # the next one has other frames and times
                heading = self.tokenizer.encode(expansion(entry.plan).partition(SLOT)[0])
                prompt = replace(prompt, reusable=spans[0].start - len(heading), outlived=video.outlived)
        return Prepared(prompt, layout.outline.text, tuple(map(self._report, layout.items, layout.placed)))

    def _branches(self, layout: Layout) -> tuple[int, ...]:
        """After each item, after the first turn (the system's, if it has one), and before the answer's."""
        ids, turn = layout.token_ids, self.tokenizer.id_of(self.processor.turn_token)
        turns = [] if turn is None else [index for index, token_id in enumerate(ids) if token_id == turn]
        items = [placed[-1].start + placed[-1].slot.rows for placed in layout.placed if placed]
        return (*items, *turns[1:2], turns[-1] if turns else len(ids) - 1)

    def _with_pages(
        self, inputs: Inputs, fit: FitOptions, opened: Opened
    ) -> tuple[Sequence[Attachment], Contents]:
        """The attachments with each file's pages in its place, and what each has become."""
        layers = [layer.io.get("pdf", {}) for layer in (self.settings.media_options, *inputs.media)]
        pdf = {name: value for layer in layers for name, value in layer.items() if value is not None}
        choice, content = (pdf.get("pages"), pdf.get("password")), pdf.get("content", "images")
        attachments: list[Attachment] = []
        contents: list[Sequence[str | Attachment]] = []
        pages = 0
        budget = PageBudget(None if fit.only_counting or fit.truncation else self.settings.max_length)
        for each in inputs.attachments:
            if not isinstance(file := each.source, File):
                attachments.append(each)
                contents.append([each])
                continue
            with at(file.place):
                if (key := (id(file.source), choice)) not in opened:
                    opened[key] = images_in_file(file.source, self.settings.access, *choice)
                pictures = [replace(each, source=page) for page in opened[key]]
                if content != "text":  # before any page is read
                    self.reader.check_counts([*attachments, *pictures])
                elif (pages := pages + len(pictures)) > DEFAULT_ITEM_LIMIT:
                    raise RequestError(f"A prompt may have the text of at most {DEFAULT_ITEM_LIMIT} pages.")
                contents.append(self._read(pictures, content, budget, opened))
                attachments += [piece for piece in contents[-1] if not isinstance(piece, str)]
                self.reader.check_counts(attachments)  # before another file is opened
        return attachments, contents

    def _read(
        self, pictures: Sequence[Attachment], content: str, budget: PageBudget, opened: Opened
    ) -> list[str | Attachment]:
        if content == "images":
            return [*pictures]
        pieces: list[str | Attachment] = []
        characters = 0
        for picture in pictures:
            if not isinstance(page := picture.source, Page | SentPage):
                pieces.append(picture)
                continue
            if (key := (id(page), "text")) not in opened:
                opened[key] = page_text(page.open(self.settings.access, WHITE), page.number)
            budget.charge(opened[key])
            check_characters(characters := characters + len(opened[key].text), self.settings.max_length)
            pieces += opened[key].beside(picture, content)
        return pieces

    def _item(self, attachment: Attachment, ordinal: int, wider: Sequence[Options], opened: Opened) -> Item:
        options, low_detail = layered(*wider, attachment.options), self.processor.low_detail
        low = layered(*wider, {**low_detail, **attachment.options}) if attachment.low_detail else None
        media = self._open(attachment, options, opened)
        if isinstance(media, EmbeddedImage) and not media.has_size:
            options = layered(options, low_detail)
        return Item(attachment.modality, ordinal, media, options, low)

    def _open(self, attachment: Attachment, options: Options, opened: Opened) -> Image | Video:
        source, settings = attachment.source, self.settings
        if source is None:
            raise RequestError("it has no data; media is cached by content, not by uuid", attachment.modality)
        if isinstance(source, Precomputed):
            if not settings.takes_embeddings:
                raise RequestError("image_embeds is off; enable_mm_embeds turns it on", "image_embeds")
            return EmbeddedImage(source, settings.unit_width, settings.patch_size, settings.access.limits)
        opener = open_image if attachment.modality == "image" else open_video
        background = checked_colour(options.get(BACKGROUND, WHITE))
        if (key := (id(source), (opener, background))) not in opened:
            opened[key] = opener(source, settings.access, background=background)
        media: Image | Video = opened[key]
        return media

    def _units(self, entry: PlannedItem, salt: bytes, adapter: Adapter | None) -> Sequence[Unit]:
        item, plan = entry.item, entry.plan
        for note in self._notes(entry):
            notice_once(f"{item.name}: {note}.")
        if isinstance(item.media, EmbeddedImage):
            ends = list(accumulate(slot.rows for slot in plan.units))
            return [Unit.precomputed(rows, salt) for rows in np.split(item.media.rows, ends[:-1])]
        if adapter and not adapter.tower_digest:  # it shares the base model's units
            adapter = None

        def cut(plan: MediaPlan) -> list[Unit]:
            cuts = zip(plan.cut(), plan.units, strict=True)
            return [Unit.of(pixels, slot.rows, slot.cost, salt, adapter) for pixels, slot in cuts]

        with naming(item.modality, item.ordinal):
            if isinstance(item.media, SlidingVideo):
                return item.media.units(entry, self.processor, cut)
            key = None
            if self.processor_cache.capacity_bytes:
                frames = tuple(entry.clip.indices) if entry.clip else None
                key = (item.media.digest(), frames, repr(plan.recipe), salt, adapter and adapter.tower_digest)
                if (known := self.processor_cache.get(key)) is not None:
                    return [replace(unit, adapter=adapter) for unit in known]
            units = cut(plan)
        # Without the adapter, whose tensors the cache would keep alive and not count.
        self.processor_cache.put(key, [replace(unit, adapter=None) for unit in units])
        return units

    def _notes(self, entry: PlannedItem) -> tuple[str, ...]:
        media, plan = entry.item.media, entry.plan
        is_encoded_slowly = self.settings.on_cpu and not isinstance(media, EmbeddedImage)
        return (*media.notes, *(plan.cpu_notes if is_encoded_slowly else ()), *plan.notes)

    def _report(self, entry: PlannedItem, placed: Sequence[Placed]) -> MediaReport:
        media, step = entry.item.media, self.processor.frames_per_unit
        times = tuple(entry.clip.times) if entry.clip and not entry.dropped else ()
        moments = [fmean(times[first : first + step]) for first in range(0, len(times), step)]
        spans = [(start, start + slot.rows) for start, slot in placed]
        slots = entry.plan.units if placed else []
        return MediaReport(
            modality=entry.item.modality,
            source_size=(media.width, media.height),
            size=entry.plan.size,
            spans=tuple(spans if len(spans) == len(slots) else [(spans[0][0], spans[-1][1])]),
            boxes=tuple(slot.box for slot in slots),
            grids=tuple(slot.grid for slot in slots),
            cached=(),
            frame_times=times,
            unit_times=tuple(moment for moment in moments for _ in range(len(placed) // len(moments))),
            notes=self._notes(entry),
            dropped=entry.dropped,
            duration=entry.choice.duration if entry.choice else None,
            doubts=media.doubts,
        )


def _spans(placed: Sequence[Placed], units: Sequence[Unit]) -> list[Span]:
    if len(placed) == len(units):
        return [Span(place.start, unit) for place, unit in zip(placed, units, strict=True)]
    (unit,), offsets = units, accumulate((slot.rows for _, slot in placed), initial=0)
    return [Span(start, unit, next(offsets), slot.rows) for start, slot in placed]
