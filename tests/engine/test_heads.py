import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, CheckpointError, ConfigError, EngineError, Head, PoolingParams, RequestError
from tests.support.engines import ledger, noise, user
from tests.support.media_fixtures import counter_clip

EXAMPLE = Path(__file__).parents[2] / "examples/screen_pointer.py"
RAW = PoolingParams(use_activation=False)


class Reward(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.score = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(config["hidden_size"], 1))

    def forward(self, prompt):
        return self.score(prompt.hidden_states[-1])


REWARD = Head(Reward, prefix="reward", architectures={"LlamaForReward": "LlamaForCausalLM"})
FAULTY = Head(lambda config: config["colour"])


@pytest.fixture(scope="module")
def tuned(tiny_llama, tmp_path_factory):
    """With its own architecture name, an added token, and the head's tensors."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("tuned") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<score>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors |= {"reward.score.1.weight": torch.arange(48.0)[None], "reward.score.1.bias": torch.ones(1)}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["LlamaForReward"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check_reward(llm):
    [output] = llm.encode("good<score>", pooling_task="reward")
    assert output.prompt_token_ids[-1] == llm._engine.info.vocab_size - 1
    last = llm.encode("good<score>", RAW)[0].outputs.data[-1]
    torch.testing.assert_close(output.outputs.data, (last @ torch.arange(48.0) + 1)[None])


def test_a_head_brings_a_tuned_checkpoints_architecture_and_tensors(tuned):
    check_reward(LLM(tuned, heads={"reward": REWARD}))
    with pytest.raises(CheckpointError, match="LlamaForReward"):
        LLM(tuned)
    with pytest.raises(CheckpointError, match=r"lacks the tensor other\.score\.1\.weight"):
        LLM(tuned, heads={"reward": Head(Reward, "other", REWARD.architectures)})
    with pytest.raises(ConfigError, match=r"heads\['mine'\] could not be built: KeyError\('colour'\)"):
        LLM(tuned, heads={"reward": REWARD, "mine": FAULTY})


def test_an_installed_head_serves_the_checkpoints_that_it_fits(
    tuned, tiny_llama, tmp_path, monkeypatch, caplog
):
    (tmp_path / "reward_plugin-1.dist-info").mkdir()
    (tmp_path / "reward_plugin-1.dist-info/METADATA").write_text("Name: reward-plugin\nVersion: 1\n")
    points = f"[foveal.heads]\nreward = {__name__}:REWARD\nbroken = no_such_module:head\n"
    points += f"faulty = {__name__}:FAULTY\n"
    (tmp_path / "reward_plugin-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    check_reward(LLM(tuned))
    assert "no_such_module" in caplog.text
    assert "left out. heads['faulty']" in caplog.text
    with pytest.raises(RequestError, match="one of embed, token_embed, not 'reward'"):
        LLM(tiny_llama).encode("x", pooling_task="reward")


def test_a_head_sees_states_ids_media_and_the_output_embedding(tiny_smolvlm):
    seen = []

    def probe(prompt):
        seen.append(prompt)
        return prompt.output_embeddings([3, 7])

    llm, messages = (
        LLM(tiny_smolvlm, heads={"probe": probe}),
        user(noise(), {"video": counter_clip(30)}, "Where?"),
    )
    [plain] = llm.encode(messages, RAW)
    [output] = llm.encode(messages, pooling_task="probe")
    [prompt] = seen
    image, video = prompt.media
    assert output.num_cached_tokens
    assert torch.equal(prompt.hidden_states, plain.outputs.data)
    assert prompt.token_ids.tolist() == output.prompt_token_ids
    assert (image.spans, image.grids, image.unit_times) == (output.media[0].spans, ((4, 4),) * 7, ())
    assert video.unit_times == video.frame_times == (0, 1.4, 2.9)
    expected = load_file(tiny_smolvlm / "model.safetensors")["lm_head.weight"][[3, 7]]
    torch.testing.assert_close(output.outputs.data, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: 1 / 0, "raised ZeroDivisionError"), (sys.exit, "raised SystemExit"), (list, "gave a list")],
)
def test_a_failing_head_costs_only_its_own_request(tiny_llama, fault, message):
    def picky(prompt):
        total = prompt.hidden_states.sum()
        prompt.hidden_states.zero_()
        return fault() if len(prompt.token_ids) == 21 else total

    llm, prompts = LLM(tiny_llama, heads={"picky": picky}), ["~" * length for length in (20, 21, 22)]
    with pytest.raises(EngineError, match=f"the head 'picky' {message}") as caught:
        llm.encode(prompts, pooling_task="picky")
    for index in (0, 2):
        assert (
            caught.value.results[index].outputs.data
            == LLM(tiny_llama).encode(prompts[index], RAW)[0].outputs.data.sum()
        )
    assert ledger(llm) == (0, 0, 0)


@pytest.mark.parametrize(
    "heads",
    [{"embed": len}, {"x": 3}, {"x": Reward}, {"x": "no.such:thing"}, {"x": Head(lambda _: len, "p")}],
)
def test_bad_heads_are_refused(tiny_llama, heads):
    with pytest.raises(ConfigError, match="heads"):
        LLM(tiny_llama, heads=heads)


def test_the_pointer_example_maps_tokens_to_the_originals_pixels(tiny_smolvlm):
    llm = LLM(tiny_smolvlm, heads={"pointer": runpy.run_path(EXAMPLE)["pointer"]})
    scores = llm.encode(user(noise(), noise(960, 640), "Click"), pooling_task="pointer")[0].outputs.data
    assert scores.shape == (6 * 16, 3)
    torch.testing.assert_close(
        scores[[0, 1, 4, 16, 95], :2], torch.tensor([[40.0, 40], [120, 40], [40, 120], [360, 40], [920, 600]])
    )


def test_the_pointer_example_encodes_only_each_new_screen(tiny_smolvlm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed in range(2):
        noise(seed=seed).save(f"{seed}.png")
    Path("clip.mp4").write_bytes(counter_clip(20))
    monkeypatch.setattr(
        sys, "argv", ["", "Click", "0.png", "1.png", "--video", "clip.mp4", "--model", str(tiny_smolvlm)]
    )
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert [line.rpartition(": ")[2] for line in capsys.readouterr().out.splitlines()] == [
        "[7]",
        "[0, 7]",
        "[0, 0, 2]",
    ]
