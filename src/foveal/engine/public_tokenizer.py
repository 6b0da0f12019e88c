"""What `get_tokenizer` returns: the calls that scripts make on a transformers tokenizer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from foveal import checks
from foveal.prompt.escapes import escape_marks, unescape
from foveal.prompt.planner import Planner
from foveal.prompt.template import ChatOptions


class PublicTokenizer:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._tokenizer = planner, planner.tokenizer
        named = self._tokenizer.named_tokens
        self.bos_token, self.eos_token, self.pad_token = (
            named.get(f"{n}_token") for n in ("bos", "eos", "pad")
        )
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            None if token is None else self._tokenizer.id_of(token)
            for token in (self.bos_token, self.eos_token, self.pad_token)
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(
            escape_marks(checks.text("text", text)), add_special_tokens=add_special_tokens
        )

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = list(map(int, token_ids)) if isinstance(token_ids, Iterable) else [token_ids]
        return self._tokenizer.decode(
            checks.token_ids("token_ids", ids, 2**31), skip_control=skip_special_tokens
        )

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        id_of = self._tokenizer.id_of
        return id_of(tokens) if isinstance(tokens, str) else [id_of(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | list[str | None] | None:
        token_of = self._tokenizer.token_of
        return [token_of(token_id) for token_id in ids] if isinstance(ids, Iterable) else token_of(ids)

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **template_kwargs: Any,
    ) -> str | list[int]:
        """Media parts become markers, and need no data. Only ids keep typed control tokens as text."""
        options = ChatOptions(
            chat_template, add_generation_prompt, continue_final_message, tools, template_kwargs
        )
        text, _ = self._planner.render(conversation, options)
        return self._tokenizer.encode(text) if tokenize else unescape(text)
