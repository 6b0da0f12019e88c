"""Reads a prompt in any of its forms: checks its shape, and takes its media out. Nothing is opened yet."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from typing import TypeAlias

from foveal.errors import Place, RequestError, at
from foveal.media.downloads import Downloads
from foveal.media.sources import MediaAccess
from foveal.options import checks
from foveal.prompt.chat_template import ChatOptions, ChatTemplate, text_escaper
from foveal.prompt.conversation import Message, read_messages, read_part
from foveal.prompt.files import File
from foveal.prompt.items import Attachment, MediaOptions, attachments_of
from foveal.prompt.placeholders import Outline
from foveal.prompt.processor import Processor
from foveal.prompt.size_limits import check_bulk, check_characters, check_values
from foveal.prompt.truncation import Truncation
from foveal.tokenizer.escapes import escape_marks
from foveal.tokenizer.tokenizer import Tokenizer

DEFAULT_ITEM_LIMIT = 999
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

Contents: TypeAlias = Sequence[Sequence[str | Attachment]]
"""The items and the texts that each attachment has turned out to hold."""
Outliner: TypeAlias = Callable[[Contents], Outline]


@dataclass(frozen=True)
class PromptSettings:
    max_length: int
    vocab_size: int
    chat_template: str | None
    item_limits: Mapping[str, int]
    media_options: MediaOptions
    caps_media_options: bool  # whether those are also the most that a request may ask for
    access: MediaAccess
    processor_cache_bytes: int
    unit_width: int
    takes_embeddings: bool
    patch_size: int | None  # of the grids that come with precomputed embeddings
    on_cpu: bool
    modalities: Sequence[str]  # beside text
    video_fps: float


@dataclass(frozen=True)
class Chat:
    messages: object
    options: ChatOptions = field(default_factory=ChatOptions)
    places: Sequence[Place | None] | None = None  # of the messages, if the caller sent them in another form


@dataclass(frozen=True)
class Parts:
    """Content parts one after another, with no template around them. Their text stays text."""

    content: Sequence[object]


@dataclass(frozen=True)
class PromptOptions:
    """As the caller gave them."""

    mm_processor_kwargs: object = None
    drop_oldest_media: bool = False
    media_io_kwargs: object = None
    cache_salt: object = None
    add_special_tokens: bool | None = None  # by default, where no chat template lays the text out
    truncation: Truncation | None = None
    frame: tuple[str, str, str] | None = (
        None  # before a raw text that has no turns, for an empty one, and after
    )


@dataclass(frozen=True)
class Inputs:
    attachments: Sequence[Attachment]
    outline: Outliner  # put off, as it runs the template, and grows with the text
    media: Sequence[MediaOptions]  # the call's, then the prompt's
    salt: bytes
    spared: "Inputs | None" = None  # the same prompt with another text in place of all that may be cut

    def owned_by(self, owner: str) -> "Inputs":
        """No `cache_salt` can spell another owner's, as UTF-8 never has this byte."""
        return replace(self, salt=owner.encode() + b"\xff" + self.salt)

    def fetching(self, downloads: Downloads, place: Place | None) -> "Inputs":
        """With its URLs left to `downloads`. `place` is the prompt's among those of its call."""
        attachments, ordinals = [], {kind: count() for kind in ("image", "video")}
        for each in self.attachments:
            file = each.source if isinstance(each.source, File) else None
            with at(item := file.place if file else Place(each.modality, next(ordinals[each.modality]))):
                path = (place, item) if place else (item,)
                source = downloads.without_urls((file or each).source, each.modality, path)
            attachments.append(replace(each, source=replace(file, source=source) if file else source))
        return replace(self, attachments=attachments)


class InputReader:
    """Its work grows with the number of values, and hardly with their length. Safe from several threads."""

    def __init__(self, tokenizer: Tokenizer, processor: Processor, settings: PromptSettings) -> None:
        self.tokenizer, self._processor, self._settings = tokenizer, processor, settings
        self._escape = text_escaper(tokenizer, processor)
        self._compile = lru_cache(maxsize=8)(lambda source: ChatTemplate(source, tokenizer, processor))

    def read(self, prompt: object, options: PromptOptions) -> Inputs:
        """`prompt` is a `Chat`, `Parts`, or a raw prompt: a string, or vLLM's dict."""
        checks.boolean("drop_oldest_media", options.drop_oldest_media)
        media = [MediaOptions.checked(self._processor, options.mm_processor_kwargs, options.media_io_kwargs)]
        salt, adds = options.cache_salt, options.add_special_tokens
        raw_adds = self._processor.adds_special_tokens if adds is None else adds
        if isinstance(prompt, Chat):
            attachments, outline = self._chat(prompt, adds)
        elif isinstance(prompt, Parts):
            attachments, outline = self._parts(prompt, raw_adds)
        elif isinstance(prompt, str | Mapping):
            given = checks.mapping(
                "prompt", {"prompt": prompt} if isinstance(prompt, str) else prompt, _PROMPT_KEYS
            )
            attachments, outline = self._raw(given, raw_adds, options.frame)
            own = given.get("mm_processor_kwargs"), given.get("media_io_kwargs")
            media.append(MediaOptions.checked(self._processor, *own))
            salt = given.get("cache_salt", salt)
        else:
            checks.refuse("a prompt", "a string or a dict", prompt)
        self.check_counts(attachments)
        salt = "" if salt is None else checks.text("cache_salt", salt)
        if len(salt) > MAX_SALT_CHARACTERS:
            checks.refuse("cache_salt", f"at most {MAX_SALT_CHARACTERS} characters", salt)
        return Inputs(attachments, outline, media, salt.encode())

    def render(self, messages: object, options: ChatOptions) -> str:
        """The conversation as escaped text, with a marker for each item."""
        conversation = read_messages(messages, self._processor)
        self.check_counts(attachments := _attachments_in(conversation))
        if any(isinstance(each.source, File) for each in attachments):
            raise RequestError(
                "A file's pages are counted only when it is read. Pass it to chat.", "messages"
            )
        return self.tokenizer.started(self._template(options).render(conversation, options))

    def check_counts(self, attachments: Sequence[Attachment]) -> None:
        for each in attachments:  # A file may yet be read as text.
            if each.modality not in self._processor.markers and not isinstance(each.source, File):
                raise RequestError(f"This model takes no {each.modality}s.", each.modality)
        for modality, number in Counter(attachment.modality for attachment in attachments).items():
            if number > (limit := self._settings.item_limits.get(modality, DEFAULT_ITEM_LIMIT)):
                raise RequestError(
                    f"The prompt has {number} {modality}s, but limit_mm_per_prompt is {limit}.", modality
                )

    def _template(self, options: ChatOptions) -> ChatTemplate:
        if options.chat_template is not None:
            return self._compile(checks.text("chat_template", options.chat_template))
        if self._settings.chat_template is None:
            raise RequestError(
                "This model has no chat template. Pass chat_template, or use generate.", "messages"
            )
        return self._compile(self._settings.chat_template)

    def _chat(self, chat: Chat, add_special_tokens: bool | None) -> tuple[list[Attachment], Outliner]:
        check_bulk(
            [chat.messages, chat.options.tools, chat.options.chat_template_kwargs], self._settings.max_length
        )
        conversation = read_messages(chat.messages, self._processor, chat.places)
        attachments = _attachments_in(conversation)

        def outline(contents: Contents) -> Outline:
            each = iter(contents)
            messages = [replace(message, parts=_unpacked(message.parts, each)) for message in conversation]
            text = self.tokenizer.started(self._template(chat.options).render(messages, chat.options))
            adds = add_special_tokens
            if adds is None:
                first = self.tokenizer.named_tokens.get("bos_token")
                adds = self._processor.chat_adds_special_tokens and not (first and text.startswith(first))
            outline = Outline.of_text(text, self._processor, add_special_tokens=adds)
            if Counter(outline.holes) != Counter(
                attachment.modality for attachment in _attachments_in(messages)
            ):
                raise RequestError(
                    "The chat template does not show each image or video of these messages.", "messages"
                )
            return outline

        return attachments, outline

    def _parts(self, given: Parts, add_special_tokens: bool) -> tuple[list[Attachment], Outliner]:
        check_bulk({"content": given.content}, self._settings.max_length)
        parts = [read_part(part, self._processor) for part in given.content]

        def outline(contents: Contents) -> Outline:
            marker, shown = self._processor.chat_marker, _unpacked(parts, iter(contents))
            text = "".join(self._escape(p) if isinstance(p, str) else marker(p.modality) for p in shown)
            return Outline.of_text(text, self._processor, add_special_tokens=add_special_tokens)

        return [part for part in parts if not isinstance(part, str)], outline

    def _raw(
        self, given: Mapping[str, object], add_special_tokens: bool, frame: tuple[str, str, str] | None
    ) -> tuple[list[Attachment], Outliner]:
        data = checks.mapping("multi_modal_data", given.get("multi_modal_data"))
        check_values(
            sum(len(each) for each in data.values() if isinstance(each, list)), self._settings.max_length
        )
        attachments = attachments_of(data, self._settings.unit_width)

        def outline(_: Contents) -> Outline:
            if given.get("prompt_token_ids") is not None:  # beside ids, `prompt` is a label, as in vLLM
                ids = checks.token_ids(
                    "prompt_token_ids", given["prompt_token_ids"], self._settings.vocab_size
                )
                return Outline.of_ids(ids, self._processor, self.tokenizer)
            text = given.get("prompt")
            markers = "".join(self._processor.chat_marker(each.modality) for each in attachments)
            text = checks.text("prompt", "" if text is None and markers else text)
            text = self._framed(text, attachments, frame) if frame else text or markers
            check_characters(len(text), self._settings.max_length)
            return Outline.of_text(escape_marks(text), self._processor, add_special_tokens=add_special_tokens)

        return attachments, outline

    def _framed(self, text: str, attachments: Sequence[Attachment], frame: tuple[str, str, str]) -> str:
        """Unless the text marks its own media, videos come first and then images."""
        before, nothing, after = frame
        if any(
            text.startswith(token) and before.startswith(token) for token in self.tokenizer.control_tokens
        ):
            return text
        if not any(marker in text for markers in self._processor.markers.values() for marker in markers):
            kinds = sorted((each.modality for each in attachments), reverse=True)
            text = "".join(map(self._processor.chat_marker, kinds)) + text
        return before + (text or nothing) + after


def _unpacked(
    parts: Sequence[str | Attachment], contents: Iterator[Sequence[str | Attachment]]
) -> list[str | Attachment]:
    return [piece for part in parts for piece in ([part] if isinstance(part, str) else next(contents))]


def _attachments_in(conversation: Sequence[Message]) -> list[Attachment]:
    return [part for message in conversation for part in message.parts if not isinstance(part, str)]
