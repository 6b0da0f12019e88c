"""What takes the place of a tower's linear layers, attention, norms and activations: our ops."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from foveal.models.generic.architecture import hf
from foveal.ops.backend import Activation, Backend

ATTENTION = "foveal"  # its name among transformers' implementations
_THREAD_ROWS = 512  # enough to keep a thread busy in every op
_ACTIVATIONS: dict[type, Activation] = {
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.QuickGELUActivation: "quick_gelu",
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
}


def activation_of(module: nn.Module) -> Activation | None:
    if type(module) is nn.GELU:
        return "gelu" if module.approximate == "none" else "gelu_tanh"
    return _ACTIVATIONS.get(type(module))


class TowerOps:
    """The back end of one tower."""

    def __init__(self, ops: Backend) -> None:
        self.ops = ops
        self.is_idle = False  # it then computes nothing, which is enough to see how a tower is wired
        self._last_mask: tuple[weakref.ref[Tensor], Tensor | None] | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kept: Tensor | None) -> Tensor:
        """From [batch, heads, rows, dim] to [batch, rows, heads, dim]. `kept` is [batch, keys]."""
        batch, heads, rows, dim = query.shape
        if self.is_idle:
            return query.new_ones(batch, rows, heads, dim)
        lengths = [key.shape[2]] * batch if kept is None else kept.sum(dim=1).tolist()
        if (group := heads // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        query, key, value = (x.transpose(1, 2).reshape(-1, heads * dim) for x in (query, key, value))
        if kept is not None and not kept.all():
            key, value = key[kept.flatten()], value[kept.flatten()]
        return self.ops.attention(query, key, value, heads, [rows] * batch, lengths).view(
            batch, rows, heads, dim
        )

    def kept_keys(self, mask: Tensor) -> Tensor | None:
        """[batch, keys], if the mask only hides some keys from all queries. Every block gets the same one."""
        if self._last_mask is None or self._last_mask[0]() is not mask:
            first = mask[:, :1, :1]
            kept = first if mask.dtype == torch.bool else first == 0
            is_plain = mask.dtype == torch.bool or bool((kept | (first <= torch.finfo(mask.dtype).min)).all())
            is_plain = is_plain and bool(kept.any(dim=-1).all()) and torch.equal(mask, first.expand_as(mask))
            self._last_mask = weakref.ref(mask), kept[:, 0, 0].clone() if is_plain else None
        return self._last_mask[1]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Our op has no mask, bias or cap, so PyTorch's takes the calls that need one."""
    tower: TowerOps = module.tower_ops
    mask, dim = attention_mask, query.shape[-1]
    is_causal = options.get("is_causal")
    is_causal = mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    kept = tower.kept_keys(mask) if mask is not None and mask.ndim == 4 else None
    has_extras = any(options.get(name) is not None for name in ("position_bias", "softcap", "s_aux"))
    if is_causal or has_extras or value.shape[-1] != dim or (mask is not None and kept is None):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if abs((gain := (options.get("scaling") or dim**-0.5) * dim**0.5) - 1) > 1e-9:
        query = query * gain
    return tower.attend(query, key, value, None if kept is None else kept.expand(len(key), -1)), None


hf.AttentionInterface.register(ATTENTION, _attention)
hf.AttentionMaskInterface.register(ATTENTION, sdpa_mask)  # or transformers would make no masks at all


def tile_by_tile(block: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Runs a block on a few of a batch's tiles at a time, whose activations then stay in the caches."""
    x, *others = inputs or (None,)
    if not isinstance(x, Tensor):
        return block(*inputs, **options)
    x = x.contiguous()  # Patches leave a convolution transposed, and every sum would keep that order.

    def is_mask(value: object) -> bool:
        return isinstance(value, Tensor) and value.shape == (len(x), 1, x.shape[1], x.shape[1])

    is_plain = all(isinstance(each, bool | None) or is_mask(each) for each in (*others, *options.values()))
    step = -(-_THREAD_ROWS * torch.get_num_threads() // x.shape[1]) if x.ndim == 3 else len(x)
    if not (is_plain and x.is_cpu and step < len(x)):
        return block(x, *others, **options)

    def run(tiles: slice) -> Any:
        own = {name: each[tiles] if is_mask(each) else each for name, each in options.items()}
        return block(x[tiles], *(each[tiles] if is_mask(each) else each for each in others), **own)

    first = run(slice(step))
    if not isinstance(first, Tensor):
        return block(x, *others, **options)
    return torch.cat([first, *(run(slice(start, start + step)) for start in range(step, len(x), step))])


class RowOp(nn.Module):
    """Applies an op to the last axis."""

    def __init__(
        self, tower: TowerOps, op: Callable[[Tensor], Tensor], widths: tuple[int, int] = (0, 0)
    ) -> None:
        super().__init__()
        self._tower, self._op = tower, op
        self.in_features, self.out_features = widths  # 0 for any
        # Towers ask a weight for its type. One that computed with this would fail, as it has no values.
        self.weight = nn.Parameter(
            torch.empty(0, dtype=tower.ops.dtype, device=tower.ops.device), requires_grad=False
        )

    def forward(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self.out_features or x.shape[-1])
        if self._tower.is_idle or not x.numel():
            return x.new_ones(shape) if self.out_features else x
        return self._op(x.reshape(-1, x.shape[-1]).to(self.weight.dtype)).view(shape)
