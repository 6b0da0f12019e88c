import re
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from foveal.cli.commands import cli
from foveal.errors import CheckpointError, ConfigError, RequestError
from foveal.layers import decoder, decoder_config, siglip
from foveal.models.idefics3 import processor as idefics3
from foveal.models.qwen_vl.processor import Qwen2VlProcessor
from foveal.verify import comparison, stages
from foveal.verify.reference import Reference
from tests.support.checkpoints import STRING_TEMPLATE, save_llama
from tests.support.engines import noise
from tests.support.media_fixtures import counter_clip
from tests.support.minicpmv import save_minicpmv
from tests.support.qwen import save_qwen, save_qwen_vl

TEXT_STAGES = ["token ids", "logits"]
MEDIA_STAGES = ["token ids", "pixels", "vision features", "logits"]
DTYPES = ["auto", "float32"]


def verify(*arguments):
    """The result, and the table's verdicts by case and stage."""
    result = CliRunner().invoke(cli, ["verify", *map(str, arguments)], catch_exceptions=False)
    verdicts = {}
    for line in result.stdout.partition("\n\n")[0].splitlines()[1:]:
        case, stage, _, _, _, verdict = re.split(r"\s{2,}", line)
        verdicts.setdefault(case, {})[stage] = verdict
    return result, verdicts


def assert_passes(arguments, media_cases):
    result, verdicts = verify(*arguments)
    expected = {"text": TEXT_STAGES} | dict.fromkeys(map(str, media_cases), MEDIA_STAGES)
    assert verdicts == {case: dict.fromkeys(names, "ok") for case, names in expected.items()}, result.output
    assert result.exit_code == 0
    return result.stdout


def failures(*arguments):
    result, verdicts = verify(*arguments)
    assert result.exit_code == 1, result.output
    failed = {
        case: [s for s, verdict in found.items() if verdict != "ok"] for case, found in verdicts.items()
    }
    return {case: names for case, names in failed.items() if names}, result.output


def wrap(monkeypatch, owner, name, change):
    """Plants a fault: `change` alters what a function gives."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(original(*arguments)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sound_model_passes_on_drawn_media(tiny_smolvlm, dtype):
    assert_passes([tiny_smolvlm, "--dtype", dtype], ["drawn image", "drawn video"])


def test_files_replace_the_drawn_media_and_flags_reach_both_sides(tiny_smolvlm, tmp_path):
    files = [tmp_path / "strip.png", tmp_path / "photo.jpg", tmp_path / "clip.mp4"]
    noise(50, 3).save(files[0])
    noise(33, 70).save(files[1])
    files[2].write_bytes(counter_clip(45))
    flags = [
        *("--mm-processor-kwargs", '{"size": {"longest_edge": 50}, "num_frames": 3}'),
        *("--hf-overrides", '{"vision_config": {"hidden_act": "silu"}}'),
        *("--max-num-batched-tokens", 7),
    ]
    assert_passes([tiny_smolvlm, *files, *flags], files)


def test_a_text_model_with_its_template_another_or_none(tiny_llama, tmp_path):
    assert_passes([tiny_llama], [])
    assert_passes([tiny_llama, "--chat-template", "Well: " + STRING_TEMPLATE], [])
    (save_llama(tmp_path) / "chat_template.jinja").unlink()
    assert_passes([tmp_path], [])
    assert_passes([tiny_llama, "--tokenizer", tmp_path, "--chat-template", STRING_TEMPLATE], [])


@pytest.fixture(scope="module", params=["2", "2.5", "3"])
def qwen_vl(request, tmp_path_factory):
    return save_qwen_vl(tmp_path_factory.mktemp("qwen_vl"), request.param)


@pytest.mark.parametrize("dtype", DTYPES)
def test_qwen_vl_passes_on_drawn_media(qwen_vl, dtype):
    table = assert_passes([qwen_vl, "--dtype", dtype], ["drawn image", "drawn video"])
    assert "at foveal's size" not in table


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize("options", ['"num_frames": 5', '"start": 1, "end": 3'])
def test_qwen_vl_passes_on_files_with_options(qwen_vl, tmp_path, options):
    files = [tmp_path / "photo.png", tmp_path / "clip.mp4"]
    noise(300, 170).save(files[0])
    files[1].write_bytes(counter_clip(37))
    options = f'{{"min_pixels": 9000, "max_pixels": 20000, {options}}}'
    assert_passes([qwen_vl, *files, "--dtype", "float32", "--mm-processor-kwargs", options], files)


def test_a_size_that_transformers_has_no_rule_for_is_marked(tmp_path):
    (clip := tmp_path / "clip.mp4").write_bytes(counter_clip(20))
    assert "at foveal's size" in assert_passes([save_qwen_vl(tmp_path, "2.5"), clip], [clip])


def test_options_that_only_foveal_takes_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"drawn image: transformers refuses .* 'shortest_edge'"):
        verify(save_qwen_vl(tmp_path, "2"), "--mm-processor-kwargs", '{"size": {"longest_edge": 9000}}')


def test_a_qwen_text_model_passes(tmp_path):
    assert_passes([save_qwen(tmp_path, "3")], [])


def test_swapped_rotary_axes_fail_only_the_logits_of_media(qwen_vl, monkeypatch):
    wrap(monkeypatch, Qwen2VlProcessor, "positions", lambda positions: positions[[0, 2, 1]])
    assert failures(qwen_vl, "--dtype", "float32")[0] == {
        "drawn image": ["logits"],
        "drawn video": ["logits"],
    }


def test_a_wrong_word_fails_only_the_token_ids(tiny_smolvlm, monkeypatch):
    monkeypatch.setattr("num2words.num2words", str)
    failed, output = failures(tiny_smolvlm)
    assert failed == {"drawn video": ["token ids"]}
    assert re.search(r"drawn video, token ids: at \d+, foveal has '.+' and transformers '.+'", output)
    assert output.endswith("differs from transformers in: token ids.\n")


def test_a_wrong_filter_fails_only_the_pixels(tiny_smolvlm, monkeypatch):
    monkeypatch.setattr(idefics3, "filter_of", lambda *_: "bicubic")
    assert failures(tiny_smolvlm)[0] == {"drawn image": ["pixels"], "drawn video": ["pixels"]}


def test_a_wrong_number_of_tiles_is_reported_with_the_shapes(tiny_smolvlm, monkeypatch):
    wrap(monkeypatch, idefics3, "_stretched", lambda size: (size[0] + 32, size[1]))
    failed, output = failures(tiny_smolvlm)
    assert failed == {"drawn image": ["token ids", "pixels"]}
    assert "foveal's shape is [1, 9, 3, 32, 32], and transformers' [1, 7, 3, 32, 32]" in output


@pytest.mark.parametrize(("dtype", "activation"), [("auto", "silu"), ("float32", "gelu")])
def test_a_wrong_tower_fails_first_at_the_features(tiny_smolvlm, monkeypatch, dtype, activation):
    monkeypatch.setattr(siglip, "activation_named", lambda _: activation)
    failed, _ = failures(tiny_smolvlm, "--dtype", dtype)
    firsts = {case: names[0] for case, names in failed.items()}
    assert firsts == {"drawn image": "vision features", "drawn video": "vision features"}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_decoder_fails_only_the_logits(tiny_smolvlm, monkeypatch, dtype):
    wrap(
        monkeypatch,
        decoder_config,
        "text_rotary",
        lambda table: replace(table, frequencies=table.frequencies / 2),
    )
    failed, _ = failures(tiny_smolvlm, "--dtype", dtype)
    assert failed == {case: ["logits"] for case in ("text", "drawn image", "drawn video")}


def test_one_bad_unit_among_many_fails_and_so_does_nan():
    right = [torch.ones(4, 8)] * 100
    for bad in (torch.full((4, 8), 1.02), torch.full((4, 8), torch.nan)):
        finding = stages.vision_features([*right[:70], bad, *right[71:]], right, stages.INT16)
        assert not finding.passed
        assert "unit 71 of 100" in finding.detail


def test_foveals_weights_are_gone_before_transformers_loads_its_own(tiny_smolvlm, monkeypatch):
    layers, alive, load_model = [], [], Reference.load_model
    for owner, name in ((decoder, "llama_layer"), (siglip, "siglip_block")):
        wrap(monkeypatch, owner, name, lambda layer: layers.append(weakref.ref(layer)) or layer)

    def load_when_counted(reference):
        alive.extend(layer() is not None for layer in layers)
        return load_model(reference)

    monkeypatch.setattr(Reference, "load_model", load_when_counted)
    verify(tiny_smolvlm)
    assert alive == [False] * 8  # with those of the dry run


def test_a_model_that_float32_would_not_fit_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr(comparison, "available_bytes", lambda _: 1000)
    with pytest.raises(ConfigError, match=r"In float32, .* needs"):
        verify(tiny_llama)


def test_minicpmv_is_refused_and_its_remote_code_is_not_run(tmp_path):
    save_minicpmv(tmp_path)
    (tmp_path / "remote.py").write_text("raise SystemExit('remote code ran')")
    overrides = '{"model_type": "minicpmv", "auto_map": {"AutoConfig": "remote.Config"}}'
    with pytest.raises(CheckpointError, match="no implementation of MiniCPMV to compare with"):
        verify(tmp_path, "--hf-overrides", overrides, "--trust-remote-code")


def test_a_picture_for_a_text_model_is_refused(tiny_llama, tmp_path):
    noise().save(tmp_path / "photo.png")
    with pytest.raises(RequestError, match=r"photo\.png: This model takes no images"):
        verify(tiny_llama, tmp_path / "photo.png")


@pytest.mark.parametrize("package", ["transformers", "torchvision"])
def test_without_the_extra_one_line_says_what_to_install(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    result, _ = verify("any-model")
    assert result.exit_code == 1
    assert result.output == f'Error: verify needs {package}: pip install "foveal[verify]"\n'


@pytest.mark.slow
@pytest.mark.real_weights
@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolVLM2-500M-Video-Instruct", "ibm-granite/granite-docling-258M"]
)
def test_more_published_checkpoints_pass(model):
    flags = ["--mm-processor-kwargs", '{"do_image_splitting": false}']
    result = CliRunner().invoke(cli, ["verify", model, *flags], catch_exceptions=False)
    assert (result.exit_code, "vision features" in result.output) == (0, True), result.output
