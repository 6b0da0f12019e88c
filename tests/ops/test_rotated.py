"""`w8a8`: which matrices it rotates, how closely they multiply, and the check of a tile at first use."""

from unittest import mock

import pytest
import torch

from foveal import LLM, ConfigError
from foveal.ops import selection
from foveal.ops.backend import Linear
from foveal.ops.coded import Coded, Codes, Form
from foveal.ops.cpu_backend import CpuBackend, instruction_sets
from foveal.ops.selection import select_backend
from tests.support.minicpmv import save_minicpmv
from tests.support.qwen import save_qwen_vl


@pytest.fixture(params=instruction_sets())
def rotating(request):
    return CpuBackend(request.param, "w8a8")


@pytest.mark.parametrize("inputs", [64, 576, 1100])
def test_a_product_errs_by_about_one_percent_despite_an_outlier(rotating, inputs):
    """tests/native/test_linear.cpp derives the noise: 1.0%, and 1.5% with AVX2's short sums."""
    x, weight = torch.randn(50, inputs), torch.randn(70, inputs)
    x[:, 3] *= 300
    exact, y = x @ weight.T, rotating.linear(x, Linear(rotating.pack_as("block", *weight.split(33))))
    assert 0.002 < (y - exact).norm() / exact.norm() < (0.017 if rotating.name.endswith("avx2") else 0.011)


def test_a_rotated_matrix_is_refused_where_it_cannot_serve(rotating):
    weight = torch.randn(8, 8)
    rotated, plain = rotating.pack_as("block", weight), rotating.pack(weight)
    with pytest.raises(ValueError, match="can only be multiplied"):
        rotating.embed(rotated, torch.tensor([0]))
    with pytest.raises(ValueError, match="both be rotated"):
        rotating.linear(weight, Linear(rotated), up=Linear(plain))


@pytest.mark.skipif(not instruction_sets(), reason="there are no native kernels")
@pytest.mark.parametrize(
    "save", [save_minicpmv, lambda folder: save_qwen_vl(folder, "2.5")], ids=["minicpmv", "qwen"]
)
def test_other_families_towers_are_rounded_and_stay_close(tmp_path, save):
    save(tmp_path)
    image = torch.randint(0, 256, (56, 56, 3), dtype=torch.uint8).numpy()
    exact, rounded = (
        LLM(tmp_path, quantization=q).image_embeds(image)["image_embeds"] for q in ("int8", "w8a8")
    )
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.05


def pretend(monkeypatch, **is_right):
    sets = {
        name: mock.Mock(multiplies_bytes_rightly=mock.Mock(return_value=v)) for name, v in is_right.items()
    }
    monkeypatch.delenv("FOVEAL_BACKEND", raising=False)
    monkeypatch.setattr(selection, "instruction_sets", lambda: sets)
    monkeypatch.setattr(selection, "CpuBackend", lambda name, _: type("Chosen", (), {"name": name}))


def test_a_tile_that_fails_its_check_gives_way_with_a_notice(monkeypatch, caplog):
    pretend(monkeypatch, amx=False, avx512=True, portable=True)
    assert (select_backend("cpu", "auto").name, caplog.messages) == ("amx", [])
    assert select_backend("cpu", "auto", "w8a8").name == "avx512"
    assert "kernels for amx give wrong sums" in caplog.text


def test_w8a8_is_refused_where_no_tile_is_right(monkeypatch):
    pretend(monkeypatch, avx2=False, portable=False)
    with pytest.raises(ConfigError, match="Use quantization='int8'"):
        select_backend("cpu", "auto", "w8a8")


def test_w8a8_says_where_it_does_not_pay(monkeypatch, caplog):
    pretend(monkeypatch, neon=True, portable=True)
    assert select_backend("cpu", "auto", "w8a8").name == "neon"
    assert "'int8' would be faster" in caplog.text


@pytest.mark.parametrize("role", ["block", "layer", "sensitive", "expert", "quantized"])
def test_a_checkpoints_codes_reach_the_8_bit_tile_only_in_blocks_and_layers(rotating, role):
    codes = Codes(torch.randint(-8, 8, (70, 320), dtype=torch.int8), torch.rand(70, 10), torch.randn(70, 10))
    weight, x = Coded.of(Form(4, has_offsets=True), codes), torch.randn(30, 320)
    exact = x @ weight.widened().T
    error = (rotating.linear(x, Linear(rotating.pack_as(role, weight))) - exact).norm() / exact.norm()
    is_rounded = role == "block" or (role == "layer" and not rotating.name.endswith("avx2"))
    assert 0.002 < error < 0.017 if is_rounded else error < 4e-4


def test_a_towers_attention_is_rounded_unless_the_sums_are_short(rotating):
    """tests/native/test_attention.cpp derives the noise."""
    arguments = *torch.randn(3, 300, 128), 2, [300], [300]
    exact = CpuBackend(rotating.name).attention(*arguments)
    error = (rotating.attention(*arguments) - exact).norm() / exact.norm()
    assert error == 0 if rotating.name.endswith("avx2") else 0.002 < error < 0.016
