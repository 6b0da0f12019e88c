"""The added tokens that tokenizer.json may lack, from the three other files that can list them."""

import tokenizers
from tokenizers import AddedToken

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint, Json, reading
from foveal.utils.notices import notice_once

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@reading("tokenizer_config.json, special_tokens_map.json or added_tokens.json")
def add_listed_tokens(core: tokenizers.Tokenizer, checkpoint: Checkpoint) -> dict[str, str]:
    """Gives those that have a name, such as `eos_token`."""
    settings = checkpoint.json("tokenizer_config.json")
    is_older = "added_tokens_decoder" not in settings  # which took the place of the other two files
    if is_older:
        settings = {**settings, **checkpoint.json("special_tokens_map.json")}
    named, unnamed = _special_tokens(settings)
    special = {token.content: token for token in (*named.values(), *unnamed)}
    if is_older:
        present = _added(core)
        listed = {
            token_id: special.get(content) or AddedToken(content)
            for content, token_id in checkpoint.json("added_tokens.json").items()
            if content not in present
        }
    else:
        listed = {int(key): _token(entry) for key, entry in settings["added_tokens_decoder"].items()}

    core.add_tokens([listed[token_id] for token_id in sorted(listed)])
    if moved := [t.content for token_id, t in listed.items() if core.token_to_id(t.content) != token_id]:
        notice_once(
            f"The tokenizer's files of {checkpoint.name} disagree on the id of {moved[0]}. "
            f"It gets {core.token_to_id(moved[0])}, as in transformers."
        )
    present = _added(core)
    core.add_special_tokens([token for content, token in special.items() if content not in present])
    return {name: token.content for name, token in named.items()}


def named_token(checkpoint: Checkpoint, name: str) -> str:
    """For a family that cannot do without it."""
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        if entry := checkpoint.json(file).get(name):
            return str(_token(entry).content)
    raise CheckpointError(
        f"{checkpoint.name} names no {name} in tokenizer_config.json. "
        "Copy that file from the base model, or name that model in tokenizer= (--tokenizer)."
    )


def _special_tokens(settings: Json) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    unnamed: list[str | Json] = []
    for field in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(extra := settings.get(field) or [], dict):
            named |= extra
        else:
            unnamed += extra
    return (
        {
            name: _token(entry, special=True)
            for name, entry in named.items()
            if entry and isinstance(entry, str | dict)  # add_bos_token is a switch
        },
        [_token(entry, special=True) for entry in unnamed],
    )


def _token(entry: str | Json, **flags: bool) -> AddedToken:
    fields: Json = {"content": entry} if isinstance(entry, str) else entry
    return AddedToken(fields["content"], **{name: fields[name] for name in _FLAGS if name in fields} | flags)


def _added(core: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in core.get_added_tokens_decoder().values()}
