"""Times one stream of a model with experts, in turns with a dense one that has the same active weights.

python benchmarks/experts.py FOLDER

FOLDER has the configs and tokenizer of a Qwen3.5 with experts. Both models get its first four layers with
random weights, and the share of its head that belongs to so few.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from foveal import LLM, SamplingParams

LAYERS, TOKENS, REPEATS = 4, 64, 7


def shortened(source: Path, target: Path, *, dense: bool) -> LLM:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((target / "config.json").read_text())
    text = config["text_config"]
    text["vocab_size"] = text["vocab_size"] * LAYERS // text["num_hidden_layers"]
    text |= {"num_hidden_layers": LAYERS, "layer_types": text["layer_types"][:LAYERS]}
    config["vision_config"]["depth"] = 1
    if dense:
        routed = text["num_experts_per_tok"] * text["moe_intermediate_size"]
        text["intermediate_size"] = routed + text["shared_expert_intermediate_size"]
        config = json.loads(json.dumps(config).replace("qwen3_5_moe", "qwen3_5").replace("5Moe", "5"))
    (target / "config.json").write_text(json.dumps(config))
    subprocess.run([sys.executable, Path(__file__).with_name("random_checkpoint.py"), target], check=True)
    return LLM(target, max_model_len=1024, speculative_config={"num_speculative_tokens": 0})


def seconds_a_token(llm: LLM, seed: int) -> float:
    """Sampled, so that the tokens, and with them the experts, keep changing."""
    params = SamplingParams(temperature=1, seed=seed, max_tokens=TOKENS + 1, ignore_eos=True)
    metrics = llm.generate({"prompt_token_ids": [seed]}, params, use_tqdm=False)[0].metrics
    assert metrics.first_token_time
    assert metrics.last_token_time
    return (metrics.last_token_time - metrics.first_token_time) / TOKENS


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        pair = [shortened(Path(sys.argv[1]), Path(folder, str(n)), dense=bool(n)) for n in range(2)]
    times = [[seconds_a_token(llm, seed) for llm in pair] for seed in range(REPEATS)]
    ratios = sorted(sparse / dense for sparse, dense in times)
    sparse, dense = (1000 * median(column) for column in zip(*times, strict=True))
    print(f"With experts {sparse:.1f} ms a token, dense {dense:.1f} ms")
    print(f"{median(ratios):.2f} times as long ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
