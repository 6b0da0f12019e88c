"""The SigLIP tower: learned positions, LayerNorm, and no class token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from foveal.layers.activations import activation_named
from foveal.layers.mlp import Mlp
from foveal.layers.vision import VisionBlock
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.ops.backend import Activation, Lengths


@dataclass(frozen=True)
class SiglipConfig:
    width: int
    inner_width: int
    depth: int
    heads: int
    patch_size: int
    side: int  # of the position table, in patches
    eps: float
    activation: Activation

    @classmethod
    def parse(cls, config: Json) -> Self:
        """With Idefics3's defaults for the fields left out."""
        patch_size = config.get("patch_size", 32)
        return cls(
            width=config.get("hidden_size", 1152),
            inner_width=config.get("intermediate_size", 3072),
            depth=config.get("num_hidden_layers", 12),
            heads=config.get("num_attention_heads", 16),
            patch_size=patch_size,
            side=config.get("image_size", 224) // patch_size,
            eps=config.get("layer_norm_eps", 1e-6),
            activation=activation_named(config.get("hidden_act", "gelu_pytorch_tanh")),
        )


class Siglip:
    def __init__(self, config: SiglipConfig, weights: Weights) -> None:
        self._ops = weights.backend
        embeddings, kernel = weights["embeddings"], (3, config.patch_size, config.patch_size)
        self._patch = embeddings.linear("patch_embedding", config.width, kernel, bias=True)
        self._positions = embeddings.tensor("position_embedding.weight", config.side**2, config.width)
        self._blocks = [
            siglip_block(config, weights[f"encoder.layers.{index}"].of_block())
            for index in range(config.depth)
        ]
        self._norm = weights.layer_norm("post_layernorm", config.width, config.eps)

    def __call__(
        self,
        patches: Tensor,
        position_ids: Tensor,
        lengths: Lengths,
        after_block: Callable[[int, Tensor, Lengths], tuple[Tensor, Lengths]] | None = None,
    ) -> Tensor:
        """From the packed patches of units with `lengths` patches each to [patches, width].

        `after_block` takes a block's index and its output, and may merge patches.
        """
        ops = self._ops
        x = ops.linear(patches, self._patch, residual=ops.take_rows(self._positions, position_ids))
        for index, block in enumerate(self._blocks):
            x = block(ops, x, lengths)
            if after_block:
                x, lengths = after_block(index, x, lengths)
        return ops.norm(x, self._norm)


def siglip_block(config: SiglipConfig, weights: Weights, mlp: Mlp | None = None) -> VisionBlock:
    width, inner = config.width, config.inner_width
    return VisionBlock(
        norm=weights.layer_norm("layer_norm1", width, config.eps),
        qkv=weights["self_attn"].fused(
            dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), width, bias=True
        ),
        heads=config.heads,
        output=weights.linear("self_attn.out_proj", width, width, bias=True),
        mlp=mlp
        or Mlp(
            norm=weights.layer_norm("layer_norm2", width, config.eps),
            first=weights.linear("mlp.fc1", inner, width, bias=True),
            activation=config.activation,
            last=weights.linear("mlp.fc2", width, inner, bias=True),
        ),
    )
