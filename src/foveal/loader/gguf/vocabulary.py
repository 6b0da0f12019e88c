"""A GGUF file's vocabulary and template, as the files that a checkpoint keeps them in."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType

from foveal.loader.checkpoint import Json

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def _words(letters: str, digits: str) -> list[Json]:
    """Contractions, words, numbers, punctuation and white space, as Llama 3 and Qwen split them."""
    kinds = [
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
        rf"\p{{N}}{digits}",
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
    split = {"type": "Split", "pattern": {"Regex": "|".join(kinds)}, "behavior": "Isolated", "invert": False}
    return [split, _BYTES | {"use_regex": False}]


# A file only names its rule for splitting text.
_RULES: Mapping[str, list[Json]] = {
    "gpt-2": [_BYTES],
    "granite-docling": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "llama-bpe": _words(r"\p{L}", "{1,3}"),
    "qwen2": _words(r"\p{L}", ""),
    "qwen35": _words(r"\p{L}\p{M}", ""),
}
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


def _own(fields: Json) -> dict[str, Any]:
    return {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}


def has_whole_vocabulary(fields: Json) -> bool:
    own = _own(fields)
    return own.get("model") == "gpt2" and own.get("pre") in _RULES and "merges" in own


def tokenizer_file(fields: Json) -> str:
    own = _own(fields)
    rule, tokens, types = own["pre"], own["tokens"], own["token_type"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": tokens[index], "special": kind == TokenType.CONTROL, **flags}
        for index, kind in enumerate(types)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    vocabulary = {tokens[index]: index for index, kind in enumerate(types) if kind != TokenType.UNUSED}
    is_llamas = rule == "llama-bpe"
    content = {
        "added_tokens": added,
        "normalizer": {"type": "NFC"} if own.get("normalizer.nfc", rule.startswith("qwen")) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _RULES[rule]},
        "post_processor": _framing({"add_bos_token": is_llamas, **own}),
        "decoder": _BYTES,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": own["merges"], "ignore_merges": is_llamas},
    }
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
    stated = {name: fields.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    # The file has them in float32, in which 0.7 is 0.69999999.
    return {name: round(value, 6) for name, value in stated.items() if value is not None} | {
        "eos_token_id": stops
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
