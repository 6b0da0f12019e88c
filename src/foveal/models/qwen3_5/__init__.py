"""Qwen3.5, 3.6 and 3.8, dense and with experts: Qwen3-VL's tower, and a mostly recurrent decoder."""

from dataclasses import replace
from functools import partial

from foveal.layers.decoder import Decoder
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.gguf.layout import GgufLayout
from foveal.models.family import Family, Model
from foveal.models.qwen import RENAMES
from foveal.models.qwen3_5.chat import Qwen35Chat
from foveal.models.qwen3_5.decoder import DRAFT_HEAD, hybrid_decoder
from foveal.models.qwen3_5.gguf import HybridDecoder
from foveal.models.qwen3_5.tool_calls import QwenXml
from foveal.models.qwen_vl.config import TowerConfig
from foveal.models.qwen_vl.gguf import QWEN3_TOWER
from foveal.models.qwen_vl.model import assemble
from foveal.models.qwen_vl.processor import Qwen3VlProcessor
from foveal.parsers.thoughts import THINK


class Qwen35Processor(Qwen35Chat, Qwen3VlProcessor):
    pass


def _load(checkpoint: Checkpoint, weights: Weights, *, has_experts: bool) -> Model:
    weights[DRAFT_HEAD].leave_out()
    tower = replace(TowerConfig.parse("3", checkpoint.config), deepstack_blocks=())
    return assemble(tower, *hybrid_decoder(checkpoint.config, has_experts=has_experts), checkpoint, weights)


def _load_text(checkpoint: Checkpoint, weights: Weights, *, has_experts: bool) -> Model:
    weights.leave_out(DRAFT_HEAD, "visual")
    config, layers = hybrid_decoder(checkpoint.config, has_experts=has_experts, has_axes=False)
    return Model(Decoder(config, weights["model"], weights["lm_head"], layers))


_TASKS = (
    ("ConditionalGeneration", Qwen35Processor, _load, QWEN3_TOWER),
    ("CausalLM", Qwen35Chat, _load_text, None),
)
FAMILIES = {
    f"Qwen3_5{kind}For{task}": Family(
        processor,
        partial(load, has_experts=bool(kind)),
        RENAMES,
        has_cuda_kernels=False,
        gguf=GgufLayout([f"qwen35{kind.lower()}"], HybridDecoder(), tower),
        thoughts=THINK,
        tool_calls=QwenXml,
    )
    for kind in ("", "Moe")
    for task, processor, load, tower in _TASKS
}
