"""Finding a GGUF model's files and what they lack, and refusing those that are wrong."""

import json
import shutil
import struct
from unittest import mock

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import LLM, CheckpointError, ConfigError
from foveal.batch.fingerprints import model_fingerprint
from foveal.cluster.placement import anchored
from foveal.loader.entry import find_files, open_checkpoint
from foveal.loader.gguf.header import read_header
from foveal.models.registry import gguf_layouts
from foveal.ops.cpu_backend import CpuBackend
from foveal.options.engine import EngineConfig
from foveal.tokenizer.tokenizer import Tokenizer
from tests.support.engines import bits, greedy, noise, user
from tests.support.gguf_files import Converted
from tests.support.hub import MODEL, check_that_the_client_is_not_imported, hub_environment, mock_hub
from tests.support.processes import started
from tests.support.qwen import save_qwen_vl

QUESTION = user(noise(), "What is this?")


@pytest.fixture
def smol(tiny_smolvlm):
    return Converted(tiny_smolvlm, lambda name: "Q8_0")


@pytest.fixture(scope="module")
def qwen_source(tmp_path_factory):
    return save_qwen_vl(tmp_path_factory.mktemp("qwen"), "2.5")


def answer(model, **options):
    return bits(LLM(model, **options).chat(QUESTION, greedy())[0])


def refusal(model, **options):
    with (
        mock.patch.object(CpuBackend, "pack_as", side_effect=AssertionError),
        pytest.raises((CheckpointError, ConfigError)) as caught,
    ):
        LLM(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_the_header_is_read_as_its_library_reads_it(smol, tmp_path):
    smol.fields |= {"a.float": 0.25, "a.switch": True, "a.nested": [[1, 2], [3]], "a.text": "Ça\n"}
    header, reader = read_header([path := smol.save(tmp_path)]), gguf.GGUFReader(path)
    assert header.fields.pop("a.nested") == [[1, 2], [3]]
    flat = (key for key in reader.fields if not key.startswith(("GGUF.", "a.nested")))
    assert header.fields == {key: reader.fields[key].contents() for key in flat}
    assert [(t.name, t.shape, t.type, t.offset, t.rows * t.row_bytes) for t in header.tensors.values()] == [
        (t.name, tuple(t.shape[::-1]), t.tensor_type, t.data_offset, t.n_bytes) for t in reader.tensors
    ]


def test_a_file_a_folder_a_type_and_split_files_give_one_answer(smol, tmp_path):
    expected = answer(path := smol.save(tmp_path / "whole"))
    smol.save(tmp_path / "split", split_max_tensors=8)
    second = next((tmp_path / "split").glob("*00002-of*"))
    assert [answer(model) for model in (path.parent, f"{second.parent}:q8_0", second)] == [expected] * 3
    blob = path.rename(tmp_path / "sha256-0123")
    assert answer(blob, mmproj=tmp_path / "whole/mmproj-F16.gguf") == expected
    second.rename(second.with_name("other.gguf"))
    assert f"has no {second.name}" in refusal(f"{second.parent}:Q8_0")
    assert "is part 2 of 3, but is named as part 1 of 1" in refusal(second.with_name("other.gguf"))


LIBRARY = [
    "a-2B-Q4_K_M",
    "a-2B-UD-Q4_K_XL",
    "mmproj-a-2B-Q8_0",
    "mmproj-a-2B-f16",
    "b.Q8_0",
    "b.mmproj-f16",
    "c-F16",
]
REPOSITORY = ["a-Q4_0", "mtp-a-Q4_0", "a-imatrix", "Q8_0/a-Q8_0", "mmproj-F32", "mmproj-F16", "mmproj-BF16"]


@pytest.mark.parametrize(
    ("names", "choice", "mmproj", "expected"),
    [
        (LIBRARY, "Q4_K_M", None, ["a-2B-Q4_K_M", "mmproj-a-2B-f16"]),
        (LIBRARY, "Q4_K_XL", "Q8_0", ["a-2B-UD-Q4_K_XL", "mmproj-a-2B-Q8_0"]),
        (LIBRARY, "b.Q8_0.gguf", None, ["b.Q8_0", "b.mmproj-f16"]),
        (LIBRARY, "F16", None, ["c-F16"]),
        ([*LIBRARY, "mmproj-F16"], "F16", None, ["c-F16"]),
        (REPOSITORY, "Q4_0", None, ["a-Q4_0", "mmproj-BF16"]),
        (REPOSITORY, "Q8_0", "mmproj-F32.gguf", ["a-Q8_0", "mmproj-F32"]),
        (REPOSITORY, "Q4_0", "", ["a-Q4_0"]),
        (["ggml-model-Q4_0", "mmproj-model-f16"], None, None, ["ggml-model-Q4_0", "mmproj-model-f16"]),
        (
            ["a-Q4_0", "mmproj-F16", "old/b-Q4_0", "old/mmproj-BF16"],
            "a-Q4_0.gguf",
            None,
            ["a-Q4_0", "mmproj-F16"],
        ),
        (
            ["a-Q4_0", "imatrix_unsloth", "MTP/a-Q4_0-MTP", "a-NVFP4", "mmproj-F16"],
            "Q4_0",
            None,
            ["a-Q4_0", "mmproj-F16"],
        ),
        (["a.i1-IQ4_XS", "b.Q8_0", "a.mmproj-f16"], "IQ4_XS", None, ["a.i1-IQ4_XS", "a.mmproj-f16"]),
        (["g-E2B_q4_0-it", "g-E2B-it-mmproj"], "Q4_0", None, ["g-E2B_q4_0-it", "g-E2B-it-mmproj"]),
        (["a-F16-split-00001-of-00001", "a-Q8_0"], "F16", None, ["a-F16-split-00001-of-00001"]),
        (["a-F16-00001-of-00001", "a-F16"], "F16", None, ["a-F16"]),
        (REPOSITORY, "Q4_0", "absent.gguf", "there is no file absent.gguf"),
        (REPOSITORY, None, None, "several GGUF files. Choose one of Q8_0, Q4_0. Name it as in"),
        (REPOSITORY, "Q5_0", None, "no GGUF file for 'Q5_0'. Choose one of Q8_0, Q4_0."),
        (["a-Q4_0", "b-Q4_0"], "Q4_0", None, "Choose one of a-Q4_0.gguf, b-Q4_0.gguf."),
    ],
)
def test_files_are_chosen_by_their_names(tmp_path, names, choice, mmproj, expected):
    for path in (tmp_path / f"{name}.gguf" for name in names):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    config = EngineConfig(model=f"{tmp_path}:{choice}" if choice else str(tmp_path), mmproj=mmproj)
    if isinstance(expected, str):
        with pytest.raises(CheckpointError, match=expected):
            find_files(config)
    else:
        assert [path.stem for paths in find_files(config)[1:3] for path in paths] == expected


def test_safetensors_win_in_a_folder_that_has_both(smol, tiny_smolvlm, tmp_path):
    smol.save(folder := shutil.copytree(tiny_smolvlm, tmp_path / "both"))
    assert answer(folder) == answer(tiny_smolvlm) != answer(f"{folder}:Q8_0")
    assert "mmproj applies to a GGUF model" in refusal(folder, mmproj="F16")


def test_a_repository_gives_only_the_files_needed_and_its_card_names_the_original(qwen_source, tmp_path):
    converted, folder = Converted(qwen_source), tmp_path / "repository"
    for name in ("tiny-Q4_K_M", "tiny-Q8_0"):
        converted.save(folder, name)
    (folder / "README.md").write_text("---\nbase_model:\n- owls/original\n---\n")

    def ask(**variables):
        arguments = "ask", "Hi", "--max-tokens", 4, "-m", f"{MODEL}:Q4_K_M"
        environment = hub_environment(hub.url, tmp_path / "home") | variables
        with started(*arguments, environment=environment, first=check_that_the_client_is_not_imported) as run:
            return run.wait(), run.out, run.lines[0]

    with mock_hub(folder, {"owls/original": qwen_source}) as hub:
        first = ask()
        assert ask(HF_HUB_OFFLINE="1") == first
    assert first[0] == 0
    assert "The small files of owls/original supply that." in first[2]
    fetched = {path.rpartition("/")[2] for path in hub.requests if path.endswith((".gguf", ".safetensors"))}
    assert fetched == {"tiny-Q4_K_M.gguf", "mmproj-F16.gguf"}


def test_what_a_file_lacks_is_named_and_comes_from_the_original(qwen_source, tiny_smolvlm, tmp_path, caplog):
    path = Converted(qwen_source).save(tmp_path)
    assert "lacks the sizes that images take, some of its tower's settings. Name the" in refusal(path)
    assert "whose num_hidden_layers is 2, not 3" in refusal(path, tokenizer=tiny_smolvlm)
    for file in qwen_source.glob("*.json"):
        shutil.copy(file, tmp_path)
    assert answer(path) == answer(qwen_source)
    assert "lacks the sizes that images take" in caplog.text
    vocabulary = tmp_path / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("<|video_pad|>", "<|clip|>"))
    assert "whose token '<|clip|>' has another id" in refusal(path)


def test_a_fine_tuned_model_keeps_its_template_and_an_embedder_its_recipe(tmp_path):
    converted = Converted(source := save_qwen_vl(tmp_path / "source", "3"))
    converted.fields["tokenizer.chat_template"] += "Represent the user"
    path = converted.save(tmp_path)
    whole, text_only = (LLM(path, tokenizer=source, mmproj=tower) for tower in (None, ""))
    assert whole.chat(user("Hi"), greedy(1))[0].prompt.endswith("Represent the user")
    assert text_only.embed("Hi")[0].prompt_token_ids == whole.embed("Hi")[0].prompt_token_ids


def test_a_text_model_leaves_another_models_tower_alone(smol, tiny_llama, tmp_path, monkeypatch):
    smol.save(tmp_path).unlink()
    assert LLM(Converted(tiny_llama).save(tmp_path))._engine.info.modalities == []
    monkeypatch.chdir(tmp_path.parent)
    assert anchored(f"{tmp_path.name}:Q8_0") == f"{tmp_path}:Q8_0"


def test_video_takes_the_originals_settings(smol, tiny_smolvlm, tmp_path, caplog):
    smol.fields["tokenizer.chat_template"] += "{# <video> #}"
    path = smol.save(tmp_path)
    assert LLM(path)._engine.info.modalities == ["image"]
    assert "lacks its video settings, and so takes only images" in caplog.text
    assert LLM(path, tokenizer=tiny_smolvlm)._engine.info.modalities == ["image", "video"]


def test_the_files_own_settings_hold(smol, tiny_smolvlm, tmp_path):
    smol.fields |= {"llama.context_length": 300, "general.sampling.temp": 0.7, "llama.expert_count": 0}
    smol.fields |= {"tokenizer.ggml.eot_token_id": 5, "tokenizer.ggml.add_bos_token": True}
    path = smol.save(tmp_path)
    info = LLM(path, tokenizer=tiny_smolvlm)._engine.info
    assert (info.max_length, info.default_params.temperature, 5 in info.eos_ids) == (300, 0.7, True)
    assert (
        LLM(path).generate("Hi", greedy(1))[0].prompt_token_ids[0]
        == smol.fields["tokenizer.ggml.bos_token_id"]
    )


@pytest.mark.parametrize(
    ("rule", "pieces"),
    [
        ("gpt-2", ["I", "'", "M", " 1234", " ne", "\u0303", "e"]),
        ("smollm", ["I", "'", "M", " ", "1", "2", "3", "4", " ne", "\u0303", "e"]),
        ("llama-bpe", ["I", "'M", " ", "123", "4", " ne", "\u0303e"]),
        ("qwen2", ["I", "'M", " ", "1", "2", "3", "4", " ne", "\u0303e"]),
        ("qwen35", ["I", "'M", " ", "1", "2", "3", "4", " ne\u0303e"]),
    ],
)
def test_each_rule_splits_text_in_its_own_way(smol, tmp_path, rule, pieces):
    smol.fields["tokenizer.ggml.pre"] = rule
    core = Tokenizer(open_checkpoint(EngineConfig(model=str(smol.save(tmp_path))), gguf_layouts))._core
    text = "".join(pieces)
    assert [text[start:end] for _, (start, end) in core.pre_tokenizer.pre_tokenize_str(text)] == pieces


def floats(*shape):
    return np.ones(shape, np.float32), Type.F32


@pytest.mark.parametrize(
    ("part", "changes", "cause"),
    [
        ("fields", {"general.type": "adapter"}, "is of the type 'adapter'"),
        ("fields", {"llama.block_count": None}, "lacks or misstates a field: KeyError('block_count')"),
        ("fields", {"llama.block_count": 3}, "lacks the tensor model.text_model.layers.2."),
        ("fields", {"llama.feed_forward_length": 64}, "is [80, 48], but the config implies [64, 48]"),
        ("fields", {"llama.attention.key_length": 10}, "but the config implies"),
        ("fields", {"llama.attention.key_length": 2**30}, "key_length is 1073741824"),
        ("fields", {"llama.rope.scaling.type": "longrope"}, "rope_type='longrope' is not supported"),
        ("fields", {"llama.logit_scale": 2.0}, "sets llama.logit_scale to 2.0, which is not supported"),
        ("fields", {"llama.attention.sliding_window": 8}, "sets llama.attention.sliding_window to 8"),
        ("fields", {"tokenizer.ggml.normalizer.lowercase": True}, "lacks the rules of its tokenizer"),
        ("tower_fields", {"clip.vision.feature_layer": [1]}, "sets clip.vision.feature_layer to [1]"),
        ("fields", {"tokenizer.ggml.pre": "falcon"}, "lacks the rules of its tokenizer"),
        ("fields", {"prism.hadamard.version": 1}, "has rotated weights"),
        ("tensors", {"rope_freqs.weight": floats(5)}, "5 rotary factors for heads of 12"),
        ("tensors", {"blk.1.extra.weight": floats(2)}, "no place for the tensors blk.1.extra.weight"),
        ("tensors", {"output.weight": (np.zeros((2, 292), np.uint8), Type.Q8_K)}, "has the type Q8_K"),
        ("tower", {"v.post_ln.bias": floats(41)}, "post_layernorm.bias is [41]"),
        ("tower_fields", {"clip.vision.projection_dim": 96}, "idefics3 tower for a width of 96"),
        ("tower_fields", {"clip.vision.projector_type": "gemma4v"}, "is a gemma4v tower"),
        ("tower_fields", {"clip.vision.preproc_image_size": None}, "lacks the size that images take"),
    ],
)
def test_an_inconsistent_file_is_refused_before_anything_is_packed(smol, tmp_path, part, changes, cause):
    setattr(smol, part, {k: v for k, v in (getattr(smol, part) | changes).items() if v is not None})
    assert cause in refusal(smol.save(tmp_path))


def test_a_damaged_or_misnamed_file_is_refused(smol, tmp_path):
    whole = (path := smol.save(tmp_path)).read_bytes()
    assert "holds only a tower" in refusal(tmp_path / "mmproj-F16.gguf")
    assert "holds no vision tower" in refusal(path, mmproj=path)
    assert "There is no file" in refusal(tmp_path / "absent.gguf")
    type_at = whole.index(b"output_norm.weight") + len("output_norm.weight") + 12
    for content, cause in [
        (whole[:-100], f"is cut short: it has {len(whole) - 100:,} of its"),
        (whole[:2000], "cut short in its header"),
        (b"", "is not a GGUF file"),
        (b"version https://git-lfs", "is not a GGUF file"),
        (whole[:4] + struct.pack(">I", 3) + whole[8:], "is big-endian"),
        (whole.replace(b"llama", b"mamba"), "architecture 'mamba', which is not read from GGUF"),
        (whole[:type_at] + struct.pack("<I", 200) + whole[type_at + 4 :], "has the type number 200"),
    ]:
        path.write_bytes(content)
        assert cause in refusal(path)


def test_no_damage_to_a_header_escapes_as_another_error(smol, tmp_path):
    whole = (path := smol.save(tmp_path)).read_bytes()
    end = min(info.offset for info in read_header([path]).tensors.values())
    places = st.integers(0, 700) | st.integers(end - 1300, end)

    @settings(max_examples=150)
    @given(places, st.integers(0, 255))
    def check(place, byte):
        path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        try:
            checkpoint = open_checkpoint(EngineConfig(model=str(path)), gguf_layouts)
        except CheckpointError as error:
            message = str(error)
        else:
            message = json.dumps(checkpoint.config) + path.name
        assert path.name in message

    check()


def test_a_batch_job_tells_types_and_towers_apart_wherever_they_lie(smol, tmp_path):
    first = smol.save(tmp_path / "first")
    moved = shutil.copytree(first.parent, tmp_path / "moved")
    smol.fields["general.name"] = "other"
    models = [(first, None), (moved, None), (first, ""), (smol.save(tmp_path / "other"), None)]
    prints = [
        model_fingerprint(find_files(EngineConfig(model=str(model), mmproj=tower))) for model, tower in models
    ]
    assert (prints[0], len(set(prints))) == (prints[1], 3)
