import sys

import pytest

from foveal import LLM
from foveal.errors import CheckpointError
from tests.support.engines import bits, greedy

_MODULE = """
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.models.family import Family, Model
from foveal.prompt.processor import Processor

loaded = []


def load(checkpoint, weights):
    loaded.append(checkpoint.name)
    return Model(Decoder(DecoderConfig.parse(checkpoint.config), weights["trunk"], weights["lm_head"]))


HERON = Family(Processor, load, renames={"model.": "trunk."})
FAULTY_MODEL = Family(Processor, lambda checkpoint, weights: weights.no_such_method())
FAULTY_CALL = Family(Processor, lambda checkpoint: None)
FAULTY_PROCESSOR = Family(lambda checkpoint: checkpoint.no_such_method(), load)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package on the path as an installer would, with the entry points given."""

    def install(*entry_points):
        (tmp_path / "heron_family.py").write_text(_MODULE)
        info = tmp_path / "heron_family-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: heron-family\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("\n".join(["[foveal.families]", *entry_points]))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("heron_family", None)


def load_as(folder, *architectures):
    return LLM(folder, hf_overrides={"architectures": list(architectures)})


def test_another_package_adds_a_family(tiny_llama, install):
    with pytest.raises(CheckpointError, match="HeronForCausalLM, which is not supported"):
        load_as(tiny_llama, "HeronForCausalLM")
    install("HeronForCausalLM = heron_family:HERON")
    [output] = load_as(tiny_llama, "HeronForCausalLM").generate("A river", greedy())
    assert sys.modules["heron_family"].loaded == [str(tiny_llama)] * 2  # the first is the dry run
    assert bits(output) == bits(LLM(tiny_llama).generate("A river", greedy())[0])


def test_a_package_may_replace_a_built_in_family(tiny_llama, install):
    install("LlamaForCausalLM = heron_family:HERON")
    LLM(tiny_llama)
    assert sys.modules["heron_family"].loaded == [str(tiny_llama)] * 2  # the first is the dry run


def test_a_package_is_imported_only_for_its_own_architecture(tiny_llama, install):
    install("HeronForCausalLM = heron_family:HERON")
    LLM(tiny_llama)
    assert "heron_family" not in sys.modules


def test_an_entry_point_that_is_no_family_is_refused(tiny_llama, install):
    install("HeronForCausalLM = heron_family:load")
    with pytest.raises(CheckpointError, match="heron_family:load is not a Family"):
        load_as(tiny_llama, "HeronForCausalLM")


@pytest.mark.parametrize(
    ("family", "error"),
    [("FAULTY_MODEL", AttributeError), ("FAULTY_PROCESSOR", AttributeError), ("FAULTY_CALL", TypeError)],
)
def test_a_fault_in_a_packages_code_is_not_blamed_on_the_checkpoint(tiny_llama, install, family, error):
    install(f"HeronForCausalLM = heron_family:{family}")
    with pytest.raises(error, match=r"no_such_method|positional argument"):
        load_as(tiny_llama, "HeronForCausalLM")


@pytest.mark.parametrize(("architectures", "named"), [(["Egret"], "Egret"), ([], "(none named)")])
def test_an_unknown_architecture_gets_the_known_ones(tiny_llama, install, architectures, named):
    install("HeronForCausalLM = heron_family:HERON")
    with pytest.raises(CheckpointError) as refusal:
        load_as(tiny_llama, *architectures)
    complaint, _, known = str(refusal.value).partition("Known: ")
    assert f"has the architecture {named}," in complaint
    assert set(known.rstrip(".").split(", ")) >= {
        "HeronForCausalLM",
        "LlamaForCausalLM",
        "MiniCPMV",
        "SmolVLMForConditionalGeneration",
    }


def test_an_unsupported_architecture_is_told_what_is_near_it(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Glm4OcrForConditionalGeneration"]}')
    with pytest.raises(CheckpointError, match=r"The nearest by name: GlmOcrForConditionalGeneration\. Known"):
        LLM(tmp_path)
