"""A GGUF file's vocabulary and template, as the files that a checkpoint keeps them in."""

import json
from collections.abc import Sequence
from typing import Any

from gguf import TokenType

from foveal.loader.checkpoint import Json
from foveal.loader.gguf import splitting

# A file has room for only three stop tokens, so llama.cpp knows others by their spelling.
_STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
)
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


def _own(fields: Json) -> dict[str, Any]:
    return {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}


def has_whole_vocabulary(fields: Json) -> bool:
    return splitting.is_known(_own(fields))


def start_id(fields: Json) -> int | None:
    own = _own(fields)
    return own.get("bos_token_id") if splitting.adds_start(own) else None


def tokenizer_file(fields: Json) -> str:
    own = _own(fields)
    tokens, types = own["tokens"], own["token_type"]
    controls = (TokenType.CONTROL, *[TokenType.USER_DEFINED] * splitting.shows_controls(own))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": tokens[index], "special": kind in controls, **flags}
        for index, kind in enumerate(types)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    ids = {tokens[index]: index for index, kind in enumerate(types) if kind != TokenType.UNUSED}
    framing = _framing({**own, "add_bos_token": start_id(fields) is not None})
    content = {"added_tokens": added, "post_processor": framing, **splitting.steps(own, ids)}
    return json.dumps(content, ensure_ascii=False)


def _framing(own: Json) -> Json:
    """The tokens that go around a raw prompt."""
    ends = {end: own[f"{end}_token_id"] for end in ("bos", "eos") if own.get(f"add_{end}_token")}
    pieces = [
        {"SpecialToken" if name in ends else "Sequence": {"id": name, "type_id": 0}}
        for name in ("bos", "A", "eos")
        if name in (*ends, "A")
    ]
    tokens = {
        end: {"id": end, "ids": [index], "tokens": [own["tokens"][index]]} for end, index in ends.items()
    }
    return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens}


def tokenizer_settings(fields: Json) -> Json:
    own = _own(fields)
    ids = {f"{name}_token": own.get(f"{key}_token_id") for name, key in _NAMED.items()}
    named = {name: own["tokens"][index] for name, index in ids.items() if index is not None}
    return {**named, "added_tokens_decoder": {}}


def generation_settings(fields: Json, stop_tokens: Sequence[str]) -> Json:
    own = _own(fields)
    stops = [own[key] for end in ("eos", "eot", "eom") if (key := f"{end}_token_id") in own]
    stops += [own["tokens"].index(token) for token in stop_tokens if token in own["tokens"]]
    typed = enumerate(zip(own["tokens"], own["token_type"], strict=True))
    stops += [index for index, (token, kind) in typed if kind == TokenType.CONTROL and token in _STOPS]
    stated = {name: fields.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    # The file has them in float32, in which 0.7 is 0.69999999.
    return {name: round(value, 6) for name, value in stated.items() if value is not None} | {
        "eos_token_id": stops,
        **{key: own[key] for key in own.keys() & {"suppress_tokens"}},
    }


def first_difference(fields: Json, tokenizer: Json) -> str | None:
    """A token whose id in a tokenizer.json is another token's in the file."""
    own = _own(fields)
    tokens, types, vocabulary = own["tokens"], own["token_type"], tokenizer["model"]["vocab"]
    ids = vocabulary.items() if isinstance(vocabulary, dict) else ()
    for token, index in (*ids, *((each["content"], each["id"]) for each in tokenizer["added_tokens"])):
        # The converter respells the spaces of added tokens, and leaves out ids beyond the embedding.
        if index < len(tokens) and token != tokens[index] and types[index] != TokenType.USER_DEFINED:
            return str(token)
    return None
