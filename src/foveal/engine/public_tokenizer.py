"""What `get_tokenizer` returns: the calls that scripts make on a transformers tokenizer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from foveal.errors import RequestError
from foveal.options import checks
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.inputs import InputReader
from foveal.tokenizer.escapes import escape_marks, unescape


class PublicTokenizer:
    def __init__(self, reader: InputReader) -> None:
        self._reader, self._tokenizer = reader, reader.tokenizer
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
        return self._tokenizer.decode(_checked_ids(token_ids), skip_control=skip_special_tokens)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        id_of = self._tokenizer.id_of
        return id_of(tokens) if isinstance(tokens, str) else [id_of(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | list[str | None] | None:
        tokens = [self._tokenizer.token_of(token_id) for token_id in _checked_ids(ids)]
        return tokens if isinstance(ids, Iterable) and getattr(ids, "shape", None) != () else tokens[0]

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_tensors: str | None = None,
        return_dict: bool = False,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        **template_kwargs: Any,
    ) -> Any:
        """Media parts become markers, and need no data. Only ids keep typed control tokens as text."""
        if return_tensors not in (None, "pt", "np"):
            checks.refuse("return_tensors", "'pt' or 'np'", return_tensors)
        pads = padding not in (False, True, "longest", "do_not_pad")  # one conversation is its own longest
        for name, asked in (("padding", pads), ("truncation", truncation), ("max_length", max_length)):
            if asked:
                raise RequestError(f"{name} is not supported: a prompt is never padded or cut.", name)
        options = ChatOptions(
            chat_template, add_generation_prompt, continue_final_message, tools, template_kwargs
        )
        text = self._reader.render(conversation, options)
        if not tokenize:
            return unescape(text)
        ids = self._tokenizer.encode(text)
        fields: dict[str, Any] = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        if return_tensors:
            as_array = torch.tensor if return_tensors == "pt" else np.array
            fields = {name: as_array([values]) for name, values in fields.items()}
        return fields if return_dict else fields["input_ids"]


def _checked_ids(ids: Any) -> list[int]:
    """From one id or many, in a list, an array or a tensor."""
    plain = ids.tolist() if hasattr(ids, "tolist") else ids
    return checks.token_ids("token_ids", list(plain) if isinstance(plain, Iterable) else [plain], 2**31)
