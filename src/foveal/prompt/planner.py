"""A request's way to the scheduler: plan it from probed sizes, then decode only what the plan takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from foveal import checks
from foveal.errors import RequestError
from foveal.media.image import open_image
from foveal.media.sources import MediaAccess
from foveal.media.video import FramesLost, open_video
from foveal.notices import notice_once
from foveal.outputs import MediaReport
from foveal.prompt.escapes import escape_marks
from foveal.prompt.items import BACKGROUND, Attachment, Item, MediaOptions, attachments_of, naming
from foveal.prompt.layout import Fitter, Layout, PlannedItem, Room
from foveal.prompt.memo import UnitMemo
from foveal.prompt.messages import read_messages
from foveal.prompt.outline import Outline
from foveal.prompt.processor import Placed, Processor
from foveal.prompt.template import ChatOptions, ChatTemplate
from foveal.prompt.tokenizer import Tokenizer
from foveal.units import Prompt, Span, Unit

_DEFAULT_ITEM_LIMIT = 999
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
    memo_bytes: int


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

    def __init__(self, tokenizer: Tokenizer, processor: Processor, settings: PlannerSettings) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self.memo = UnitMemo(settings.memo_bytes)
        self._settings = settings
        self._fitter = Fitter(tokenizer, processor, settings.max_length)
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
        text, attachments = self.render(messages, chat)
        outline = Outline.of_text(text, self.processor, add_special_tokens=False)
        if Counter(outline.holes) != Counter(attachment.modality for attachment in attachments):
            raise RequestError(
                "The chat template does not show each image or video of these messages.", "messages"
            )
        return self._plan(outline, attachments, [media], room, cache_salt)

    def plan_prompt(self, prompt: object, media: MediaOptions, room: Room) -> Planned:
        if not isinstance(prompt, str | Mapping):
            checks.refuse("a prompt", "a string or a dict", prompt)
        fields = checks.mapping(
            "prompt", {"prompt": prompt} if isinstance(prompt, str) else prompt, _PROMPT_KEYS
        )
        if fields.get("prompt_token_ids") is not None:  # beside ids, `prompt` is only their label, as in vLLM
            ids = checks.token_ids("prompt_token_ids", fields["prompt_token_ids"], self._settings.vocab_size)
            outline = Outline.of_ids(ids, self.processor, self.tokenizer)
        else:
            text = escape_marks(checks.text("prompt", fields.get("prompt")))
            outline = Outline.of_text(text, self.processor, add_special_tokens=True)
        attachments = attachments_of(fields.get("multi_modal_data"))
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
                units = [] if entry.dropped else self._units(entry, planned.salt)
            except FramesLost as lost:  # the prompt may state the frames' times, so it is laid out again
                items = [replace(e.item, media=lost.video) if e is entry else e.item for e in layout.items]
                return self.prepare(
                    replace(planned, layout=self._fitter.lay_out(layout.outline, items, layout.room))
                )
            spans += [Span(place.start, unit) for place, unit in zip(placed, units, strict=True)]
        positions = self.processor.positions(len(layout.token_ids), layout.placed)
        prompt = Prompt(tuple(layout.token_ids), positions, tuple(spans), planned.salt)
        return Prepared(prompt, layout.outline.text, list(map(_report, layout.items, layout.placed)))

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
        salt_bytes = b"" if salt is None else checks.text("cache_salt", salt).encode()
        items: list[Item] = []
        for index, modality in enumerate(outline.holes):
            of_its_kind = [attachment for attachment in attachments if attachment.modality == modality]
            ordinal = outline.holes[:index].count(modality)
            options: dict[str, Any] = {}
            for layer in (self._settings.media_options, *media):
                options |= layer.for_item(modality, ordinal, len(of_its_kind))
            options |= of_its_kind[ordinal].options
            with naming(f"{modality} {ordinal + 1}"):
                if of_its_kind[ordinal].source is None:
                    raise RequestError("it has no data; media is cached by content, not by uuid", modality)
                opened = (open_image if modality == "image" else open_video)(
                    of_its_kind[ordinal].source,
                    self._settings.access,
                    background=options.get(BACKGROUND, (255, 255, 255)),
                )
            items.append(Item(modality, ordinal, opened, options))
        layout = self._fitter.lay_out(outline, items, room)
        if max(layout.token_ids) >= self._settings.vocab_size:
            token = self.tokenizer.token_of(max(layout.token_ids))
            raise RequestError(f"The tokenizer knows {token}, but the model's embedding does not.", "prompt")
        return Planned(layout, salt_bytes)

    def _units(self, entry: PlannedItem, salt: bytes) -> Sequence[Unit]:
        item, plan = entry.item, entry.plan
        for note in (*item.media.notes, *plan.notes):
            notice_once(f"{item.name}: {note}.")
        with naming(item.name):
            key = None
            if self.memo.capacity_bytes:
                frames = tuple(entry.clip.indices) if entry.clip else None
                key = (item.media.digest(), frames, repr(plan.recipe), salt)
                if (known := self.memo.get(key)) is not None:
                    return known
            cuts = zip(plan.cut(), plan.slots, strict=True)
            units = [Unit.of(pixels, slot.rows, slot.cost, salt) for pixels, slot in cuts]
        self.memo.put(key, units)
        return units


def _report(entry: PlannedItem, placed: Sequence[Placed]) -> MediaReport:
    media = entry.item.media
    return MediaReport(
        modality=entry.item.modality,
        source_size=(media.width, media.height),
        size=entry.plan.size,
        spans=tuple((start, start + slot.rows) for start, slot in placed),
        boxes=tuple(slot.box for _, slot in placed),
        cached=(),
        frame_times=tuple(entry.clip.times) if entry.clip and not entry.dropped else (),
        notes=(*media.notes, *entry.plan.notes),
        dropped=entry.dropped,
    )
