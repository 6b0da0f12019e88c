"""Fills a model of transformers' from our weights, strictly, and puts our ops in place of its modules."""

import copy
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.modeling_layers import GradientCheckpointingLayer

from foveal.errors import CheckpointError
from foveal.layers.weights import Weights
from foveal.models.generic.architecture import quietly
from foveal.models.generic.modules import ATTENTION, RowOp, TowerOps, activation_of, tile_by_tile
from foveal.ops.backend import Linear

# These draft tokens, pool for a tower's own training, or generate speech, pictures and actions.
_SPARE = re.compile(
    r"\bmtp|packing_position_embedding|vision_model\.head|^(talker|token2wav|code2wav|time_embedder)"
    r"|moe_gen|\.(add_[qkv]_proj|to_add_out|norm_added_[qk])\.|^(audio_|action_)?(proj_(in|out)\.|modality_embed)"
)


def fill(model: Any, weights: Weights, tower: TowerOps) -> None:
    """`model` is on the meta device, and its decoder and its head have been taken out."""
    _leave_out_unused(model, weights)
    _compute_buffers(model, tower)
    _attend_with_ops(model, tower)
    _fill(model, weights, tower, _converted(model, weights))


def _leave_out_unused(model: Any, weights: Weights) -> None:
    """The audio tower, and the parts that checkpoints carry for other work than answering in text."""
    audio = model.get_encoder(modality="audio")
    for name, module in list(model.named_modules()):
        if module is audio and audio not in (model, model.base_model):  # which stand in for a missing one
            model.set_submodule(name, nn.Module())
            weights[name].leave_out()
    weights.leave_out_tensors(filter(_SPARE.search, weights.tensor_names()))


def _compute_buffers(model: Any, tower: TowerOps) -> None:
    """Those that no file holds, such as rotary frequencies. Initialising leaves meta tensors as they are."""
    saved = model.state_dict()
    computed = [(name, buffer) for name, buffer in model.named_buffers() if name not in saved]
    for name, buffer in computed:
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, torch.zeros_like(buffer, device=tower.ops.device))
    if computed:
        model.initialize_weights()


def _attend_with_ops(model: Any, tower: TowerOps) -> None:
    with quietly():  # A tower whose attention cannot be replaced keeps its own.
        model.set_attn_implementation(ATTENTION)
    for module in model.modules():
        module.tower_ops = tower


def _converted(model: Any, weights: Weights) -> dict[str, Tensor]:
    """The tensors that transformers splits or transposes as it loads them."""
    wanted = model.state_dict()
    tensors: dict[str, Tensor] = {}
    converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    for name in (name for name in weights.tensor_names() if name not in wanted):
        for converter in converters:
            target, pattern = converter.rename_source_key(name)
            if pattern is None or target not in wanted or len(converter.source_patterns) > 1:
                continue
            own: Any = copy.deepcopy(converter)
            own.add_tensor(target, name, pattern, partial(weights.stored, name, *weights.shape_of(name)))
            tensors |= own.convert(target, model=model, config=model.config)
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name].shape:
            shapes = f"{list(tensor.shape)}, but the config implies {list(wanted[name].shape)}"
            raise CheckpointError(f"The tensor {name} is {shapes}.")
    return tensors


def _fill(module: nn.Module, weights: Weights, tower: TowerOps, converted: dict[str, Tensor]) -> None:
    ops = tower.ops
    if isinstance(module, GradientCheckpointingLayer):  # which every block of a transformer is
        weights = weights.of_block()
        module.forward = partial(tile_by_tile, module.forward)
    for name, blank in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if blank.is_meta:
            dtype = ops.dtype if blank.is_floating_point() else blank.dtype
            if (stored := converted.get(weights.name_of(name))) is None:
                stored = weights.stored(name, *blank.shape, floats=blank.is_floating_point())
            tensor = stored.to(ops.device, dtype, copy=True)
            is_parameter = isinstance(blank, nn.Parameter)
            setattr(module, name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
    for name, child in list(module.named_children()):
        if own := _replacement(child, name, weights, tower, converted):
            setattr(module, name, own)
        else:
            _fill(child, weights[name], tower, converted)


def _replacement(
    module: nn.Module, name: str, weights: Weights, tower: TowerOps, converted: dict[str, Tensor]
) -> RowOp | None:
    """Only for these very classes, as a subclass may compute something else."""
    ops = tower.ops
    if activation := activation_of(module):
        return RowOp(tower, partial(ops.rowwise, activation=activation))
    if type(module) is nn.LayerNorm and len(module.normalized_shape) == 1 and module.bias is not None:
        norm = weights.layer_norm(name, module.normalized_shape[0], module.eps)
        return RowOp(tower, partial(ops.norm, norm=norm))
    if type(module) is not nn.Linear:
        return None
    weight, bias = (converted.get(weights.name_of(f"{name}.{part}")) for part in ("weight", "bias"))
    if weight is None:
        layer = weights.linear(name, module.out_features, module.in_features, bias=module.bias is not None)
    elif bias is None and module.bias is not None:
        raise CheckpointError(f"The checkpoint lacks the tensor {weights.name_of(name)}.bias.")
    else:
        layer = Linear(ops.pack(weight), None if bias is None else bias.to(ops.device, ops.dtype, copy=True))
    return RowOp(tower, partial(ops.linear, layer=layer), (module.in_features, module.out_features))
