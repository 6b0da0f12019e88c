"""Text to ids and ids to bytes, from a checkpoint's tokenizer.json."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import dropwhile

import tokenizers
from tokenizers import AddedToken, normalizers

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint
from foveal.tokenizer.added_tokens import add_listed_tokens
from foveal.tokenizer.escapes import SLOT, UNESCAPES

SLOT_ID = -1  # what `encode` gives for SLOT
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = sorted(set(range(256)) - printable)
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Tokenizer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        control_tokens: Sequence[str] = (),
        shown_tokens: Sequence[str] = (),
        start_id: int | None = None,
        source: str | None = None,
        lowers_case: bool = False,
    ) -> None:
        """With `start_id`, every prompt starts with that token, once. `source` stands for tokenizer.json."""
        self._start_id = start_id
        source = source or checkpoint.text("tokenizer.json")
        if source is None:
            raise CheckpointError(
                f"{checkpoint.name} has no tokenizer.json, and other forms of a vocabulary are not read. "
                "Name a model that has one, such as its base model, in tokenizer= (--tokenizer)."
            )
        try:
            self._core = core = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises no narrower type
            raise CheckpointError(f"tokenizer.json of {checkpoint.name} cannot be read: {error}") from error
        core.no_truncation()
        core.no_padding()

        self.named_tokens = add_listed_tokens(core, checkpoint)
        if absent := [token for token in control_tokens if core.token_to_id(token) is None]:
            raise CheckpointError(
                f"The tokenizer of {checkpoint.name} lacks {', '.join(absent)}, which its prompts need. "
                "Copy tokenizer_config.json from the base model, or name it in tokenizer= (--tokenizer)."
            )
        added = {token.content: token for token in core.get_added_tokens_decoder().values()}
        self._added = frozenset(added)
        reserved = {*control_tokens, *self.named_tokens.values()}
        controls = [token for token in added.values() if token.special or token.content in reserved]
        self.control_tokens = [token.content for token in controls]
        self._control_ids = frozenset(map(core.token_to_id, self.control_tokens))
        self._skipped_ids = self._control_ids - set(map(core.token_to_id, shown_tokens))
        # Matched before normalising, or the breaks that hide them in users' text would be gone.
        core.add_special_tokens(
            [AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False) for t in controls]
        )
        steps = [normalizers.Replace(escaped, plain) for escaped, plain in UNESCAPES]
        own = [normalizers.Lowercase() if lowers_case else None, core.normalizer]
        core.normalizer = normalizers.Sequence([*steps, *filter(None, own)])
        core.add_special_tokens([AddedToken(SLOT, normalized=False)])
        self._slot_id = core.token_to_id(SLOT)

    def encode(self, escaped: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch form lets other threads run meanwhile.
        ids: list[int] = self._core.encode_batch_fast([escaped], add_special_tokens=add_special_tokens)[0].ids
        if add_special_tokens and self._start_id is not None:
            ids = [self._start_id, *dropwhile(self._start_id.__eq__, ids)]
        return [SLOT_ID if token_id == self._slot_id else token_id for token_id in ids]

    def starts_in(self, text: str) -> list[int]:
        """The index of each token's first character."""
        return [start for start, _ in self._core.encode_batch([text], add_special_tokens=False)[0].offsets]

    def started(self, chat: str) -> str:
        """With the token that starts every prompt, which a template may leave to the tokenizer."""
        start = "" if self._start_id is None else self.token_of(self._start_id) or ""
        return start + chat.removeprefix(start)

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._core.token_to_id(token)
        return token_id

    def token_of(self, token_id: int) -> str | None:
        """None for the rows that pad an embedding beyond the vocabulary."""
        token: str | None = None if token_id == self._slot_id else self._core.id_to_token(token_id)
        return token

    def is_control(self, token_id: int) -> bool:
        return token_id in self._control_ids

    def is_skipped(self, token_id: int) -> bool:
        """Whether `skip_special_tokens` takes it out of an answer."""
        return token_id in self._skipped_ids

    def bytes_of(self, token_id: int) -> bytes:
        token = self.token_of(token_id) or ""
        if token in self._added:
            return token.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF[character] for character in token)
        match = _BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(match[1]) if match else token.replace("\u2581", " ").encode()

    def decode(self, token_ids: Iterable[int], *, skip_control: bool) -> str:
        """As the start of a text, where some vocabularies drop a leading space."""
        known = [token_id for token_id in token_ids if token_id != self._slot_id]
        text: str = self._core.decode(known, skip_special_tokens=skip_control)
        return text

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._core.decoder
        return decoder is not None and decoder.decode(["\u0100"]) == "\0"  # its spelling of the byte 0
