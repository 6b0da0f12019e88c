"""Lays a conversation out as text. Only the template's own words can become control tokens or markers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from foveal.core.units import Modality
from foveal.errors import CheckpointError, RequestError
from foveal.loader.checkpoint import Checkpoint
from foveal.options import checks
from foveal.prompt.conversation import Message
from foveal.prompt.items import Attachment
from foveal.prompt.processor import Processor
from foveal.prompt.sandbox import SandboxedTemplate
from foveal.prompt.template_gaps import TemplateGaps
from foveal.tokenizer.escapes import END, Escaper
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.utils.notices import notice_for_client

_MAX_DEPTH = 64


@dataclass(frozen=True)
class ChatOptions:
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None


def published_template(checkpoint: Checkpoint) -> str | None:
    """In transformers' order: a processor's template, which knows media, comes before the tokenizer's."""
    template: str | list[dict[str, str]] | None = (
        checkpoint.json("processor_config.json").get("chat_template")
        or checkpoint.json("chat_template.json").get("chat_template")
        or _template_file(checkpoint)
        or checkpoint.json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _template_file(checkpoint: Checkpoint) -> str | None:
    """One that was cut short would otherwise load, and then fail every request."""
    if (source := checkpoint.text("chat_template.jinja")) is None:
        return None
    path = checkpoint.folder / "chat_template.jinja"
    try:
        variables = SandboxedTemplate(source).variables
    except RequestError as error:
        raise CheckpointError(f"{path} is damaged or cut short. {error}") from error
    if "messages" not in variables:
        raise CheckpointError(f"{path} is damaged or cut short: it does not use `messages`.")
    return source


def text_escaper(tokenizer: Tokenizer, processor: Processor, *others: str) -> Escaper:
    spellings = [marker for markers in processor.markers.values() for marker in markers]
    controls = [token for token in tokenizer.control_tokens if token not in processor.typed_tokens]
    return Escaper([*controls, *spellings, *others])


def _mentions_thoughts(text: str) -> bool:
    """Unless given the thoughts apart, Qwen's templates take all that is before a closing tag for them."""
    before, opened, _ = text.partition("<think>")
    return bool(opened and before.strip()) and "</think>" not in before


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, processor: Processor) -> None:
        self._source = source
        self._template = SandboxedTemplate(source)
        if "messages" not in self._template.variables:
            raise RequestError(
                "chat_template is no file, nor a template that uses `messages`.", "chat_template"
            )
        self._named_tokens = tokenizer.named_tokens
        self._markers, self._chat_marker = processor.markers, processor.chat_marker
        self._escape = text_escaper(tokenizer, processor)
        # Qwen's vocabulary does not reserve the tag with which a result could pass for the user's words.
        self._escape_result = text_escaper(tokenizer, processor, "</tool_response>")
        self._gaps = TemplateGaps(source, self._try_messages, processor.turn_token)
        self._takes_parts = cache(self._probe_parts)

    def shows(self, field: str) -> bool:
        """Whether the template mentions a variable or a message's field."""
        return field in self._source

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """The text is escaped, and has a marker for each attachment."""
        variables = self._variables(options)
        messages = self._gaps.rearranged(messages)
        laid_out = [self._message(message) for message in messages]
        if options.continue_final_message:
            final = laid_out[-1]
            final["content"] += END if isinstance(final["content"], str) else [{"type": "text", "text": END}]
        text = self._template.render({**variables, "messages": laid_out})
        self._gaps.check_shown(messages, variables)
        if options.continue_final_message:
            text, found, _ = text.partition(END)
            if not found:
                raise RequestError(
                    "The chat template does not show the final message.", "continue_final_message"
                )
        elif options.add_generation_prompt and messages[-1].role == "tool":
            text = self._gaps.with_a_turn_open(text, variables)
        return text

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        prompts = checks.boolean("add_generation_prompt", options.add_generation_prompt)
        if checks.boolean("continue_final_message", options.continue_final_message) and prompts:
            raise RequestError(
                "continue_final_message needs add_generation_prompt=False.", "continue_final_message"
            )
        if options.tools and "tools" not in self._template.variables:
            raise RequestError("This model's chat template has no place for tools.", "tools")
        own = {
            "add_generation_prompt": prompts,
            "tools": self._escaped(checks.items("tools", options.tools)) if options.tools else None,
        }
        extra = checks.mapping("chat_template_kwargs", options.chat_template_kwargs)
        for name in extra:
            if name in (*own, "messages", "chat_template", *self._named_tokens):
                raise RequestError(f"chat_template_kwargs may not set {name!r}.", "chat_template_kwargs")
            if name == "documents" and extra[name] and name not in self._template.variables:
                raise RequestError(
                    "This model's chat template has no place for documents. Put their text in a message.",
                    name,
                )
            if name not in self._template.variables:
                notice_for_client(
                    f"The chat template does not use {str(name)[:60]!a} of chat_template_kwargs."
                )
        return {**self._named_tokens, **self._escaped(extra), **own}

    def _message(self, message: Message) -> dict[str, Any]:
        if "tool_calls" in message.extras and not self.shows("tool_calls"):
            raise RequestError("This model's chat template has no place for tool_calls.", "messages")
        extras = dict(message.extras)
        if "reasoning" in extras and self.shows("reasoning_content"):  # one field, under two names
            extras.setdefault("reasoning_content", extras.pop("reasoning"))
        for field in extras:
            if field != "tool_call_id" and not self.shows(str(field)):  # Results are known by their order.
                notice_for_client(f"The chat template does not show a message's {str(field)[:60]!a}.")
        escape = self._escape_result if message.role == "tool" else self._escape
        texts = [escape(p) if isinstance(p, str) else self._chat_marker(p.modality) for p in message.parts]
        if message.role == "assistant" and _mentions_thoughts("".join(texts)):
            extras.setdefault("reasoning_content", "")
        content: str | list[dict[str, str]] = "\n".join(texts)
        is_one_text = len(texts) == 1 and isinstance(message.parts[0], str)
        if self._takes_parts(message.role) and not (is_one_text and self._takes_strings):
            content = [
                {"type": part.modality}
                if isinstance(part, Attachment) and part.modality in self._native_modalities
                else {"type": "text", "text": text}
                for part, text in zip(message.parts, texts, strict=True)
            ]
        return {**self._escaped(extras), "role": message.role, "content": content}

    def _escaped(self, value: Any, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise RequestError(f"A value for the chat template is nested more than {_MAX_DEPTH} deep.")
        if isinstance(value, str):
            return self._escape(checks.text("a value for the chat template", value))
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(entry, depth + 1) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(entry, depth + 1) for entry in value]
        return value

    # Templates do not declare the content that they expect, and given another kind may drop it silently.

    @cached_property
    def _takes_strings(self) -> bool:
        return "[probe]" in self._probe("[probe]")

    def _probe_parts(self, role: str) -> bool:
        """One that takes a user's parts may still print another role's as a Python list."""
        parts = [{"type": "text", "text": "[probe]"}]
        own, other = {"role": role, "content": parts}, {"role": "user", "content": "x"}
        as_users, as_own = self._probe(parts), self._try([own, other]) or self._try([other, own]) or ""
        return "[probe]" in as_users and "'[probe]'" not in as_users + as_own

    @cached_property
    def _native_modalities(self) -> set[Modality]:
        """Those for which the template writes the marker itself."""
        return {
            modality
            for modality, markers in self._markers.items()
            if any(marker in self._probe([{"type": modality}]) for marker in markers)
        }

    def _probe(self, content: object) -> str:
        return self._try([{"role": "user", "content": content}]) or ""

    def _try_messages(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str | None:
        return self._try(list(map(self._message, messages)), variables)

    def _try(
        self, messages: Sequence[Mapping[str, object]], variables: Mapping[str, Any] | None = None
    ) -> str | None:
        """None if the template refuses such a conversation."""
        try:
            return self._template.render({**(variables or self._named_tokens), "messages": messages})
        except RequestError:
            return None
