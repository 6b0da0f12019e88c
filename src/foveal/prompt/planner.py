"""A request's way to the scheduler: plan it from probed sizes, then decode only what the plan takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np

from foveal import checks
from foveal.errors import RequestError, naming
from foveal.lora.request import Adapter
from foveal.media.image import Image, open_image
from foveal.media.pixels import WHITE, checked_colour
from foveal.media.scope import current_scope
from foveal.media.sources import MediaAccess
from foveal.media.video import FramesLost, Video, open_video
from foveal.notices import notice_once
from foveal.outputs import MediaReport
from foveal.prompt.bulk import check_bulk, check_characters, check_values
from foveal.prompt.chat_template import ChatOptions, ChatTemplate, text_escaper
from foveal.prompt.conversation import read_messages, read_part
from foveal.prompt.embeddings import EmbeddedImage, Precomputed
from foveal.prompt.escapes import escape_marks
from foveal.prompt.items import BACKGROUND, Attachment, Item, MediaOptions, attachments_of, layered, unstacked
from foveal.prompt.layout import Fitter, Layout, PlannedItem, Room
from foveal.prompt.placeholders import Outline
from foveal.prompt.processor import Placed, Processor
from foveal.prompt.processor_cache import ProcessorCache
from foveal.prompt.tokenizer import Tokenizer
from foveal.step import HeadCall, Pool
from foveal.units import Prompt, Span, Unit

_DEFAULT_ITEM_LIMIT = 999
MAX_SALT_CHARACTERS = 1024  # it is hashed again for each prompt, answer and unit
_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "multi_modal_uuids",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "cache_salt",
)


@dataclass(frozen=True)
class PlannerSettings:
    max_length: int
    vocab_size: int
    chat_template: str | None
    media_options: MediaOptions
    item_limits: Mapping[str, int]
    access: MediaAccess
    processor_cache_bytes: int
    unit_width: int
    takes_embeddings: bool
    patch_size: int | None  # of the grids that come with precomputed embeddings
    on_cpu: bool = True


@dataclass(frozen=True)
class Planned:
    layout: Layout
    salt: bytes
    adapter: Adapter | None = None
    readout: Pool | HeadCall | None = None


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    text: str | None
    media: Sequence[MediaReport]  # `cached` is for the engine to fill in
    readout: Pool | HeadCall | None = None


class Planner:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, processor: Processor, settings: PlannerSettings) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self.processor_cache = ProcessorCache(settings.processor_cache_bytes)
        self._settings = settings
        self._fitter = Fitter(tokenizer, processor, settings.max_length)
        self._escape = text_escaper(tokenizer, processor)
        self._compile = lru_cache(maxsize=8)(lambda source: ChatTemplate(source, tokenizer, processor))

    @property
    def settings(self) -> PlannerSettings:
        return self._settings

    def template(self, source: str | None = None) -> ChatTemplate:
        source = self._settings.chat_template if source is None else checks.text("chat_template", source)
        if source is None:
            raise RequestError(
                "This model has no chat template. Pass chat_template, or use generate.", "messages"
            )
        return self._compile(source)

    def render(self, messages: object, options: ChatOptions) -> tuple[str, list[Attachment]]:
        """The conversation as escaped text with markers, and the items that they stand for."""
        conversation = read_messages(messages, self.processor)
        attachments = [
            part for message in conversation for part in message.parts if not isinstance(part, str)
        ]
        self._check_counts(attachments)
        return self.template(options.chat_template).render(conversation, options), attachments

    def plan_chat(
        self, messages: object, chat: ChatOptions, media: MediaOptions, room: Room, cache_salt: object = None
    ) -> Planned:
        check_bulk([messages, chat.tools, chat.chat_template_kwargs], self._settings.max_length)
        text, attachments = self.render(messages, chat)
        outline = Outline.of_text(text, self.processor, add_special_tokens=False)
        if Counter(outline.holes) != Counter(attachment.modality for attachment in attachments):
            raise RequestError(
                "The chat template does not show each image or video of these messages.", "messages"
            )
        return self._plan(outline, attachments, [media], room, cache_salt)

    def plan_parts(
        self, content: Sequence[object], media: MediaOptions, room: Room, cache_salt: object = None
    ) -> Planned:
        """Content parts one after another, with no template around them. Their text stays text."""
        check_bulk({"content": content}, self._settings.max_length)
        parts = [read_part(part, self.processor) for part in content]
        attachments = [part for part in parts if not isinstance(part, str)]
        self._check_counts(attachments)
        marker = self.processor.chat_marker
        text = "".join(
            self._escape(part) if isinstance(part, str) else marker(part.modality) for part in parts
        )
        outline = Outline.of_text(text, self.processor, add_special_tokens=True)
        return self._plan(outline, attachments, [media], room, cache_salt)

    def plan_prompt(self, prompt: object, media: MediaOptions, room: Room) -> Planned:
        if not isinstance(prompt, str | Mapping):
            checks.refuse("a prompt", "a string or a dict", prompt)
        fields = checks.mapping(
            "prompt", {"prompt": prompt} if isinstance(prompt, str) else prompt, _PROMPT_KEYS
        )
        media_data = checks.mapping("multi_modal_data", fields.get("multi_modal_data"))
        check_values(
            sum(len(s) for s in media_data.values() if isinstance(s, list)), self._settings.max_length
        )
        attachments = attachments_of(media_data, self._settings.unit_width)
        self._check_counts(attachments)
        if fields.get("prompt_token_ids") is not None:  # beside ids, `prompt` is only their label, as in vLLM
            ids = checks.token_ids("prompt_token_ids", fields["prompt_token_ids"], self._settings.vocab_size)
            outline = Outline.of_ids(ids, self.processor, self.tokenizer)
        else:
            given = fields.get("prompt")
            alone = "".join(self.processor.chat_marker(attachment.modality) for attachment in attachments)
            text = checks.text("prompt", alone if given is None and alone else given) or alone
            check_characters(len(text), self._settings.max_length)
            outline = Outline.of_text(escape_marks(text), self.processor, add_special_tokens=True)
        attachments = unstacked(attachments, outline.holes.count("image"), self._settings.unit_width)
        self._check_counts(attachments)
        outline.check_holes([attachment.modality for attachment in attachments], self.processor)
        own = MediaOptions.checked(
            self.processor, fields.get("mm_processor_kwargs"), fields.get("media_io_kwargs")
        )
        return self._plan(outline, attachments, [media, own], room, fields.get("cache_salt"))

    def prepare(self, planned: Planned) -> Prepared:
        layout = planned.layout
        spans: list[Span] = []
        for entry, placed in zip(layout.items, layout.placed, strict=True):
            try:
                units = [] if entry.dropped else self._units(entry, planned.salt, planned.adapter)
            except FramesLost as lost:  # the prompt may state the frames' times, so it is laid out again
                items = [replace(e.item, media=lost.video) if e is entry else e.item for e in layout.items]
                return self.prepare(
                    replace(planned, layout=self._fitter.lay_out(layout.outline, items, layout.room))
                )
            spans += [Span(place.start, unit) for place, unit in zip(placed, units, strict=True)]
        positions = self.processor.positions(len(layout.token_ids), layout.placed)
        prompt = Prompt(tuple(layout.token_ids), positions, tuple(spans), planned.salt, planned.adapter)
        return Prepared(
            prompt,
            layout.outline.text,
            tuple(map(self._report, layout.items, layout.placed)),
            planned.readout,
        )

    def _check_counts(self, attachments: Sequence[Attachment]) -> None:
        for modality, count in Counter(attachment.modality for attachment in attachments).items():
            if modality not in self.processor.markers:
                raise RequestError(f"This model takes no {modality}s.", modality)
            if count > (limit := self._settings.item_limits.get(modality, _DEFAULT_ITEM_LIMIT)):
                raise RequestError(
                    f"The prompt has {count} {modality}s, but limit_mm_per_prompt is {limit}.", modality
                )

    def _plan(
        self,
        outline: Outline,
        attachments: Sequence[Attachment],
        media: list[MediaOptions],
        room: Room,
        salt: object,
    ) -> Planned:
        checks.boolean("drop_oldest_media", room.drop_oldest_media)
        salt = "" if salt is None else checks.text("cache_salt", salt)
        if len(salt) > MAX_SALT_CHARACTERS:
            checks.refuse("cache_salt", f"at most {MAX_SALT_CHARACTERS} characters", salt)
        items: list[Item] = []
        by_kind = {kind: [each for each in attachments if each.modality == kind] for kind in {*outline.holes}}
        ordinals = {kind: iter(range(len(of_its_kind))) for kind, of_its_kind in by_kind.items()}
        for modality in outline.holes:
            of_its_kind, ordinal = by_kind[modality], next(ordinals[modality])
            wider = [
                layer.for_item(modality, ordinal, len(of_its_kind))
                for layer in (self._settings.media_options, *media)
            ]
            attachment = of_its_kind[ordinal]
            options = layered(*wider, attachment.options)
            low = None
            if attachment.low_detail:
                low = layered(*wider, {**self.processor.low_detail, **attachment.options})
            with naming(modality, ordinal):
                opened = self._open(attachment, options)
            if isinstance(opened, EmbeddedImage) and not opened.has_size:
                options = layered(options, self.processor.low_detail)
            items.append(Item(modality, ordinal, opened, options, low))
        layout = self._fitter.lay_out(outline, items, room)
        if max(layout.token_ids) >= self._settings.vocab_size:
            token = self.tokenizer.token_of(max(layout.token_ids))
            raise RequestError(f"The tokenizer knows {token}, but the model's embedding does not.", "prompt")
        return Planned(layout, salt.encode())

    def _open(self, attachment: Attachment, options: Mapping[str, Any]) -> Image | Video:
        source, settings = attachment.source, self._settings
        if source is None:
            raise RequestError("it has no data; media is cached by content, not by uuid", attachment.modality)
        if isinstance(source, Precomputed):
            if not settings.takes_embeddings:
                raise RequestError("image_embeds is off; enable_mm_embeds turns it on", "image_embeds")
            return EmbeddedImage(source, settings.unit_width, settings.patch_size, settings.access.limits)
        opener = open_image if attachment.modality == "image" else open_video
        background = checked_colour(options.get(BACKGROUND, WHITE))
        return current_scope().once(
            source, (opener, background), lambda: opener(source, settings.access, background=background)
        )

    def _units(self, entry: PlannedItem, salt: bytes, adapter: Adapter | None) -> Sequence[Unit]:
        item, plan = entry.item, entry.plan
        for note in self._notes(entry):
            notice_once(f"{item.name}: {note}.")
        if isinstance(item.media, EmbeddedImage):
            ends = list(accumulate(slot.rows for slot in plan.slots))
            return [Unit.precomputed(rows, salt) for rows in np.split(item.media.rows, ends[:-1])]
        adapter = (
            adapter if adapter and adapter.tower_digest else None
        )  # the others share the base model's units
        with naming(item.modality, item.ordinal):
            key = None
            if self.processor_cache.capacity_bytes:
                frames = tuple(entry.clip.indices) if entry.clip else None
                key = (item.media.digest(), frames, repr(plan.recipe), salt, adapter and adapter.tower_digest)
                if (known := self.processor_cache.get(key)) is not None:
                    return known
            cuts = zip(plan.cut(), plan.slots, strict=True)
            units = [Unit.of(pixels, slot.rows, slot.cost, salt, adapter) for pixels, slot in cuts]
        self.processor_cache.put(key, units)
        return units

    def _notes(self, entry: PlannedItem) -> tuple[str, ...]:
        media, plan = entry.item.media, entry.plan
        is_encoded_slowly = self.settings.on_cpu and not isinstance(media, EmbeddedImage)
        return (*media.notes, *(plan.cpu_notes if is_encoded_slowly else ()), *plan.notes)

    def _report(self, entry: PlannedItem, placed: Sequence[Placed]) -> MediaReport:
        media, step = entry.item.media, self.processor.frames_per_unit
        times = tuple(entry.clip.times) if entry.clip and not entry.dropped else ()
        moments = [fmean(times[first : first + step]) for first in range(0, len(times), step)]
        return MediaReport(
            modality=entry.item.modality,
            source_size=(media.width, media.height),
            size=entry.plan.size,
            spans=tuple((start, start + slot.rows) for start, slot in placed),
            boxes=tuple(slot.box for _, slot in placed),
            grids=tuple(slot.grid for _, slot in placed),
            cached=(),
            frame_times=times,
            unit_times=tuple(moment for moment in moments for _ in range(len(placed) // len(moments))),
            notes=self._notes(entry),
            dropped=entry.dropped,
        )
