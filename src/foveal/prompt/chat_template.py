"""Lays a conversation out as text. Only the template's own words can become control tokens or markers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from foveal.core.units import Modality
from foveal.errors import CheckpointError, RequestError
from foveal.loader.checkpoint import Checkpoint
from foveal.options import checks
from foveal.prompt.conversation import Message
from foveal.prompt.instructions import with_instructions_in_turns
from foveal.prompt.items import Attachment
from foveal.prompt.processor import Processor
from foveal.prompt.sandbox import SandboxedTemplate
from foveal.tokenizer.escapes import END, Escaper
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.utils.notices import notice_for_client

_MAX_DEPTH = 64
_NUMBERED = re.compile(r"\[probe (\d+)\]", re.IGNORECASE)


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
    return Escaper([*tokenizer.control_tokens, *spellings, *others])


def _is_a_result(part: str | Attachment) -> bool:
    """Some clients send a tool's result as a user's message."""
    return isinstance(part, str) and part.lstrip().startswith("<tool_response>")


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
        self._turn_token = processor.turn_token
        self._places_of, self._takes_parts = cache(self._probe_places), cache(self._probe_parts)

    def shows(self, field: str) -> bool:
        """Whether the template mentions a variable or a message's field."""
        return field in self._source

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """The text is escaped, and has a marker for each attachment."""
        variables = self._variables(options)
        messages = self._with_a_user(self._with_instructions_shown(self._with_words_shown(messages)))
        laid_out = [self._message(message) for message in messages]
        if options.continue_final_message:
            final = laid_out[-1]
            final["content"] += END if isinstance(final["content"], str) else [{"type": "text", "text": END}]
        text = self._template.render({**variables, "messages": laid_out})
        self._check_shown(messages, variables)
        if options.continue_final_message:
            text, found, _ = text.partition(END)
            if not found:
                raise RequestError(
                    "The chat template does not show the final message.", "continue_final_message"
                )
        elif options.add_generation_prompt and messages[-1].role == "tool":
            text = self._with_a_turn_open(text, variables)
        return text

    def _with_instructions_shown(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not any(message.role in ("system", "developer") for message in messages):
            return messages
        if not (self._knows_developer and all(self._places_of("developer"))):
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        shows_first, shows_later = self._places_of("system")
        return messages if shows_later else with_instructions_in_turns(messages, shows_first=shows_first)

    def _with_words_shown(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Llama 3's template drops what is said beside a call, so that becomes a message of its own."""
        shown: list[Message] = []
        for message in messages:
            if "tool_calls" in message.extras and any(message.parts) and self._drops_words_beside_calls:
                shown += [replace(message, extras={}), replace(message, parts=[""])]
            else:
                shown.append(message)
        return shown

    def _with_a_user(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Qwen3.5's template refuses a chat in which no user speaks, so one says nothing at its start."""
        said = (message.parts[0] for message in messages if message.role == "user")
        if not (all(map(_is_a_result, said)) and self._needs_a_user):
            return messages
        start = int(messages[0].role in ("system", "developer"))
        return [*messages[:start], Message("user", [""], {}), *messages[start:]]

    def _with_a_turn_open(self, text: str, variables: Mapping[str, Any]) -> str:
        """Gemma 4's template ends the model's turn after words beside a call, and then opens no other."""
        turn, asked = self._turn_token, [self._message(Message("user", ["[probe]"], {}))]
        ending = (self._try(asked, variables) or "").partition("[probe]")[2]
        closing, found, opening = ending.partition(turn) if turn else ("", "", "")
        if not (found and closing.strip() and closing in text.rpartition(turn)[2]):
            return text
        return text.rpartition(closing)[0] + closing + turn + opening

    def _check_shown(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
        """Lays the same conversation out with a number for each text and call, and looks for every one."""
        roles: list[str] = []

        def number(role: str) -> str:
            roles.append(role)
            return f"[probe {len(roles) - 1}]"

        def numbered(message: Message) -> dict[str, Any]:
            role, extras = message.role, dict(message.extras)
            parts = [number(role) if isinstance(p, str) and p.strip() else p for p in message.parts]
            if calls := extras.get("tool_calls"):
                extras["tool_calls"] = [
                    {**c, "function": {**c["function"], "name": number(role)}} for c in calls
                ]
            return self._message(Message(role, parts, extras))

        if (text := self._try(list(map(numbered, messages)), variables)) is None:
            return
        shown = set(_NUMBERED.findall(text))
        if lost := next((role for index, role in enumerate(roles) if str(index) not in shown), None):
            remedy = "Put it right after its call" if lost == "tool" else "Send it in another role"
            raise RequestError(
                f"The chat template would leave out part of a message whose role is {lost}. "
                f"{remedy}, or use another template.",
                "messages",
            )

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

    @cached_property
    def _knows_developer(self) -> bool:
        return self.shows("'developer'") or self.shows('"developer"')

    @cached_property
    def _needs_a_user(self) -> bool:
        return self._try([self._message(Message("system", ["x"], {}))]) is None

    @cached_property
    def _drops_words_beside_calls(self) -> bool:
        call = {"id": "x" * 9, "type": "function", "function": {"name": "x", "arguments": {}}}
        turns = Message("user", ["x"], {}), Message("assistant", ["[probe]"], {"tool_calls": [call]})
        text = self._try(list(map(self._message, turns)))
        return text is not None and "[probe]" not in text

    def _probe_places(self, role: str) -> tuple[bool, bool]:
        """Whether the template shows an instruction at the start, and whether it shows one anywhere."""

        def is_shown(*before: str) -> bool:
            turns = [*((other, "x") for other in before), (role, "[probe]"), ("user", "x")]
            return "[probe]" in (
                self._try([self._message(Message(who, [said], {})) for who, said in turns]) or ""
            )

        return is_shown(), is_shown() and is_shown(role, role) and is_shown("user", "assistant")

    def _probe(self, content: object) -> str:
        return self._try([{"role": "user", "content": content}]) or ""

    def _try(
        self, messages: Sequence[Mapping[str, object]], variables: Mapping[str, Any] | None = None
    ) -> str | None:
        """None if the template refuses such a conversation."""
        try:
            return self._template.render({**(variables or self._named_tokens), "messages": messages})
        except RequestError:
            return None
