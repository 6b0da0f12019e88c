import pytest
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors
from tokenizers import Tokenizer as Core

from foveal.loader.checkpoint import Checkpoint
from foveal.tokenizer.escapes import Escaper
from foveal.tokenizer.tokenizer import Tokenizer


@pytest.fixture
def sentencepiece(tmp_path):
    """In Llama 2's style: a space mark, a space before the first word only, and bytes as a fallback."""
    tokens = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    core = Core(models.BPE({token: i for i, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens([AddedToken("<s>", normalized=True)])
    core.save(str(tmp_path / "tokenizer.json"))
    return Tokenizer(Checkpoint(str(tmp_path)))


def test_stretches_keep_their_place_in_the_text(sentencepiece):
    ids = sentencepiece.encode("a<s>a", add_special_tokens=True)
    assert [sentencepiece.token_of(token_id) for token_id in ids] == ["<s>", "▁a", "<s>", "a"]


def test_tokens_give_back_their_bytes(sentencepiece, tiny_llama):
    text = " a é中\n<s>🙂"
    for tokenizer in (sentencepiece, Tokenizer(Checkpoint(str(tiny_llama)))):
        ids = tokenizer.encode(Escaper(tokenizer.control_tokens)(text))
        assert b"".join(map(tokenizer.bytes_of, ids)) == text.encode()
        assert not any(map(tokenizer.is_control, ids))


def test_rows_beyond_the_vocabulary_have_no_text(sentencepiece):
    assert [sentencepiece.bytes_of(token_id) for token_id in (260, 261)] == [b"", b""]
