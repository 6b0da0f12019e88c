"""Every architecture that runs with transformers' processor and tower, against transformers itself."""

import re
from pathlib import Path

import pytest
import torch

from foveal import LLM
from foveal.models.generic import modules
from foveal.options.engine import EngineConfig
from foveal.verify.comparison import compare, table
from tests.support.architecture_checkpoints import reference, save_architecture
from tests.support.architectures import ARCHITECTURES
from tests.support.engines import greedy, mean_kl, noise, recorded_logits

QUICK = ("gemma3", "lfm2_vl", "mistral3", "paddleocr_vl")
STORY = "The river runs under the bridge, past the market and into the sea."


def run(llm, text, images, forced=None):
    # transformers reads the answer as a part of the prompt, where it would take a pad for more media.
    controls = filter(llm._engine.info.tokenizer.is_control, range(llm._engine.info.vocab_size))
    params = greedy(logit_bias=dict.fromkeys(controls, -100))
    with recorded_logits(forced) as rows:
        (output,) = llm.generate({"prompt": text, "multi_modal_data": {"image": images}}, params)
    return output, torch.stack(rows)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES]
)
def test_equals_transformers_in_chunks_and_after_a_cache_hit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(modules, "_THREAD_ROWS", 4)  # so that even these tiles pass a block one by one
    folder, marker = save_architecture(tmp_path, name), ARCHITECTURES[name].marker
    text, images = f"Look.{marker}{STORY} {marker}\n{STORY}", [noise(150, 90), noise(60, 130, seed=1)]
    options = {"max_model_len": 1024, "max_num_batched_tokens": 13}

    exact = LLM(folder, dtype="float32", **options)
    output, logits = run(exact, text, images)
    answer = output.outputs[0].token_ids
    token_ids, expected = reference(folder, text, images, answer)
    assert output.prompt_token_ids == token_ids
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(run(exact, text, images, answer)[1], expected, atol=1e-4, rtol=0)
    # A tower whose rows were lost in the noise would prove nothing.
    assert (run(exact, text, [images[0], noise(60, 130, seed=2)], answer)[1] - logits).abs().max() > 1e-3

    native = LLM(folder, **options)
    (_, cold), (hit, warm) = (run(native, text, images, answer) for _ in range(2))
    assert mean_kl(expected, cold) < 1e-4
    assert hit.num_cached_tokens >= hit.media[0].spans[0][1]
    assert torch.equal(warm, cold)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "llava" else pytest.mark.slow) for name in ARCHITECTURES]
)
def test_verify_covers_it(tmp_path, name):
    """Its prompts are chats, which the test above leaves out."""
    options = {"max_model_len": 2048}
    findings = compare(EngineConfig.from_options(save_architecture(tmp_path, name), options), [])
    assert "vision features" in table(findings)
    assert all(finding.passed for _, finding in findings), table(findings)


def test_the_manual_lists_these_and_no_others():
    page = (Path(__file__).parents[2] / "docs/reference/transformers.md").read_text()
    table = page.partition("## Architectures")[2].partition("\n## ")[0]
    cells = [line.split("|")[2] for line in table.splitlines() if line.startswith("| ")]
    assert sorted(re.findall(r"`(\w+)`", "".join(cells[1:]))) == sorted(ARCHITECTURES)
