"""What the caches give a screen agent that reads every hidden state, and what an adapter costs decoding.

    python benchmarks/agent.py [MODEL]

Making the adapter needs peft and transformers.
"""

import statistics
import sys
import tempfile
import time

import peft
import transformers

from foveal import LLM, LoRARequest, SamplingParams
from foveal.bench.inputs import Inputs

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolVLM-256M-Instruct"
TURNS = 5


def fifth_turn() -> None:
    history: list[dict] = []
    for turn in range(TURNS):
        screenshot, _ = Inputs(turn, None, (0, 0)).screenshots()
        history.append({"role": "user", "content": [{"type": "image", "image": screenshot}, "Where next?"]})
        history.append({"role": "assistant", "content": f"click({turn}0, 200)"})

    seconds = []
    for name, options in (("on", {}), ("off", {"enable_prefix_caching": False, "mm_processor_cache_gb": 0})):
        with LLM(MODEL, **options) as llm:
            for turn in range(1, TURNS) if name == "on" else ():
                llm.encode(history[: 2 * turn - 1], use_tqdm=False)
            started = time.perf_counter()
            [output] = llm.encode(history[:-1], use_tqdm=False)
            seconds.append(time.perf_counter() - started)
        print(
            f"caches {name}: {seconds[-1]:.1f} s for {len(output.outputs.data)} rows of "
            f"{len(output.prompt_token_ids)}; encoded: {[item.num_encoded_units for item in output.media]}"
        )
    print(f"the fifth turn is {seconds[1] / seconds[0]:.1f} times as fast with the caches")


def adapter_cost(folder: str) -> None:
    """Of one that updates every linear layer."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL)
    peft.get_peft_model(
        model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    ).save_pretrained(folder)
    llm, params = LLM(MODEL), SamplingParams(temperature=0, max_tokens=96, ignore_eos=True)

    def seconds(streams: int, adapter: LoRARequest | None) -> float:
        outputs = llm.generate(
            [f"Tale {i}:" for i in range(streams)], params, lora_request=adapter, use_tqdm=False
        )
        return outputs[0].metrics.last_token_time - outputs[0].metrics.first_token_time

    for streams in (1, 16):
        ratios = [seconds(streams, LoRARequest("a", 1, folder)) / seconds(streams, None) for _ in range(5)]
        print(f"rank 16, {streams} streams: a token takes {statistics.median(ratios) - 1:.0%} longer")


if __name__ == "__main__":
    fifth_turn()
    with tempfile.TemporaryDirectory() as scratch:
        adapter_cost(scratch)
