"""Lays a conversation out as text. Only the template's own words can become control tokens or markers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from foveal.core.units import Modality
from foveal.errors import CheckpointError, RequestError
from foveal.loader.checkpoint import Checkpoint
from foveal.options import checks
from foveal.prompt.conversation import Message
from foveal.prompt.instructions import joined_to_first
from foveal.prompt.items import Attachment
from foveal.prompt.processor import Processor
from foveal.prompt.sandbox import SandboxedTemplate
from foveal.tokenizer.escapes import END, Escaper
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.utils.notices import notice_for_client, notice_once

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


def text_escaper(tokenizer: Tokenizer, processor: Processor) -> Escaper:
    spellings = [marker for markers in processor.markers.values() for marker in markers]
    return Escaper([*tokenizer.control_tokens, *spellings])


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
        self._skips = cache(self._probe_role)

    def shows(self, field: str) -> bool:
        """Whether the template mentions a variable or a message's field."""
        return field in self._source

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """The text is escaped, and has a marker for each attachment."""
        variables = self._variables(options)
        messages = self._with_instructions_shown(messages, options.continue_final_message)
        laid_out = [self._message(message) for message in messages]
        for role in {message.role for message in messages if any(message.parts)}:
            if self._skips(role):
                notice_once(f"The chat template does not show the text of {role} messages.")
        if not options.continue_final_message:
            return self._template.render({**variables, "messages": laid_out})
        final = laid_out[-1]
        final["content"] += END if isinstance(final["content"], str) else [{"type": "text", "text": END}]
        text, found, _ = self._template.render({**variables, "messages": laid_out}).partition(END)
        if not found:
            raise RequestError("The chat template does not show the final message.", "continue_final_message")
        return text

    def _with_instructions_shown(self, messages: Sequence[Message], keeps_last: bool) -> Sequence[Message]:
        if not (self.shows("'developer'") or self.shows('"developer"')):
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        movable = messages[: len(messages) - keeps_last]
        if not any(message.role == "system" for message in movable):
            return messages
        if self._skips("system"):
            return [*joined_to_first(movable, "user"), *messages[len(movable) :]]
        if any(message.role == "system" for message in movable[1:]) and self._takes_one_system_message:
            return [*joined_to_first(movable, "system"), *messages[len(movable) :]]
        return messages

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
            if not self.shows(str(field)):
                notice_for_client(f"The chat template does not show a message's {str(field)[:60]!a}.")
        texts = [self._text(part) for part in message.parts]
        content: str | list[dict[str, str]] = "\n".join(texts)
        is_one_text = len(texts) == 1 and isinstance(message.parts[0], str)
        if self._takes_parts and not (is_one_text and self._takes_strings):
            content = [
                {"type": part.modality}
                if isinstance(part, Attachment) and part.modality in self._native_modalities
                else {"type": "text", "text": text}
                for part, text in zip(message.parts, texts, strict=True)
            ]
        return {**self._escaped(extras), "role": message.role, "content": content}

    def _text(self, part: str | Attachment) -> str:
        if isinstance(part, str):
            return self._escape(part)
        return self._chat_marker(part.modality)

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

    @cached_property
    def _takes_parts(self) -> bool:
        text = self._probe([{"type": "text", "text": "[probe]"}])
        return "[probe]" in text and "'[probe]'" not in text

    @cached_property
    def _native_modalities(self) -> set[Modality]:
        """Those for which the template writes the marker itself."""
        return {
            modality
            for modality, markers in self._markers.items()
            if any(marker in self._probe([{"type": modality}]) for marker in markers)
        }

    def _probe_role(self, role: str) -> bool:
        """Whether the template leaves out this role's text, at its usual place in a conversation."""
        around = {
            "system": ([], ["user"]),
            "developer": ([], ["user"]),
            "user": ([], []),
            "assistant": (["user"], []),
        }
        return self._shows_between(role, *around.get(role, (["user", "assistant"], []))) is False

    @cached_property
    def _takes_one_system_message(self) -> bool:
        """Whether it shows one at the start, and drops or refuses a later one."""
        first, *later = (
            self._shows_between("system", before, ["user"])
            for before in ([], ["system"], ["user", "assistant"])
        )
        return bool(first) and not all(later)

    def _shows_between(self, role: str, before: Sequence[str], after: Sequence[str]) -> bool | None:
        """None if the template refuses such a conversation."""
        turns = [*((other, "x") for other in before), (role, "[probe]"), *((other, "x") for other in after)]
        extras: dict[str, dict[str, Any]] = {}
        if role == "tool" and self.shows("tool_calls"):  # some show a result only after its call
            call = {"id": "x", "type": "function", "function": {"name": "x", "arguments": {}}}
            extras["assistant"] = {"tool_calls": [call]}
        text = self._try([self._message(Message(who, [said], extras.get(who, {}))) for who, said in turns])
        return None if text is None else "[probe]" in text

    def _probe(self, content: object) -> str:
        return self._try([{"role": "user", "content": content}]) or ""

    def _try(self, messages: Sequence[Mapping[str, object]]) -> str | None:
        try:
            return self._template.render({**self._named_tokens, "messages": messages})
        except RequestError:
            return None
