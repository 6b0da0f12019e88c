"""The rules by which a GGUF vocabulary splits text, as parts of a tokenizer.json. A file only names them."""

from collections.abc import Mapping, Sequence

from gguf import TokenType

from foveal.loader.checkpoint import Json

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_DIGITS_APART: list[Json] = [{"type": "Digits", "individual_digits": True}, _BYTES]
_SPACE = "\u2581"  # as SentencePiece spells it
_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3", "lfm2")
_QWEN_2 = ("qwen2", "deepseek-r1-qwen")
_UNREAD = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")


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


_RULES: Mapping[str, list[Json]] = {
    "gpt-2": [_BYTES],
    "granite-docling": [_BYTES],
    **dict.fromkeys(("smollm", "refact"), _DIGITS_APART),
    **dict.fromkeys((*_LLAMA_3, "dbrx"), _words(r"\p{L}", "{1,3}")),
    **dict.fromkeys(_QWEN_2, _words(r"\p{L}", "")),
    "qwen35": _words(r"\p{L}\p{M}", ""),
}


def is_known(own: Json) -> bool:
    """`own` has the fields under `tokenizer.ggml`."""
    if any(own.get(key) for key in _UNREAD):
        return False
    if own.get("model") == "gpt2":
        return own.get("pre") in _RULES and "merges" in own and not own.get("add_space_prefix")
    return {"gemma4": "merges", "llama": "scores"}.get(own.get("model", "")) in own


def shows_controls(own: Json) -> bool:
    """Gemma 4's converter calls some control tokens user-defined, so that llama.cpp shows them."""
    return own.get("model") == "gemma4"


def adds_start(own: Json) -> bool:
    """As llama.cpp decides it, which overrules the first files of Gemma 4."""
    by_default = own.get("model") == "llama" or own.get("pre") in _LLAMA_3
    return own.get("model") == "gemma4" or bool(own.get("add_bos_token", by_default))


def steps(own: Json, ids: Mapping[str, int]) -> Json:
    """The normalizer, the pre-tokenizer, the model and the decoder."""
    model = {"type": "BPE", "vocab": ids}
    if own["model"] == "gpt2":
        composes = own.get("normalizer.nfc", own["pre"] in (*_QWEN_2, "qwen35"))
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": _RULES[own["pre"]]},
            "model": model | {"merges": own["merges"], "ignore_merges": own["pre"] in _LLAMA_3},
            "decoder": _BYTES,
        }
    normalizers: list[Json] = [_replacing(" ", _SPACE)]
    decoders: list[Json] = [_replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if own.get("add_space_prefix", own["model"] == "llama"):
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    merges = own["merges"] if own["model"] == "gemma4" else _merges_by_score(own, ids)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model | {"merges": merges, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replacing(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _merges_by_score(own: Json, ids: Mapping[str, int]) -> Sequence[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the piece with the highest score."""
    pieces = (index for index, kind in enumerate(own["token_type"]) if kind == TokenType.NORMAL)
    ranked = (own["tokens"][index] for index in sorted(pieces, key=lambda index: -own["scores"][index]))
    pairs = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in pairs if left in ids and right in ids]
