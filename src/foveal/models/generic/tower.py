"""Runs transformers' own forward pass as far as its decoder, and takes what that would have been given."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveal.core.units import Unit
from foveal.errors import CheckpointError
from foveal.layers.decoder_config import GLOBAL, WINDOWED
from foveal.layers.weights import Weights
from foveal.models.generic.loading import fill
from foveal.models.generic.modules import TowerOps
from foveal.models.generic.processor import GenericProcessor

_UNDERSTOOD = {
    *("inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep"),
    *("visual_pos_masks", "deepstack_visual_embeds", "vision_mask", "deepstack_features"),
}
_SMALL_LOGIT, _LARGE_LOGIT = 2.0**-12, 2.0**24  # a cap leaves the first as it is, and stops the second


class Wiring(NamedTuple):
    """What the model does around its decoder."""

    planes: int
    sees_spans: bool
    logit_scale: float
    logit_cap: float


class _DecoderReached(Exception):
    """Its argument is all that the decoder was called with."""


class _Outputs(dict[Any, Tensor]):
    """Models read a decoder's result in every way, and pass on a cache and more from it."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self.get(name)

    def __missing__(self, index: int) -> Tensor:
        return [*self.values()][index]


class _Embedding(nn.Module):
    """Its rows are NaN, so that those which the model replaces can be told from those which it reads."""

    def __init__(self, width: int, tower: TowerOps) -> None:
        super().__init__()
        self.weight = torch.full((width,), torch.nan, dtype=tower.ops.dtype, device=tower.ops.device)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.weight.repeat(*input_ids.shape, 1)


class _AbsentDecoder(nn.Module):
    def __init__(self, config: Any, tower: TowerOps) -> None:
        super().__init__()
        self.config, self.embed_tokens = config, _Embedding(config.hidden_size, tower)
        self.result: Tensor | None = None  # without one, it ends the pass

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def forward(self, **arguments: Any) -> _Outputs:
        if self.result is None:
            raise _DecoderReached(arguments)
        return _Outputs(last_hidden_state=self.result)


class Tower:
    def __init__(self, skeleton: Any, processor: GenericProcessor, weights: Weights) -> None:
        """It takes the skeleton for its own."""
        self._model, self._processor, self._ops = skeleton, processor, TowerOps(weights.backend)
        decoder, paths = skeleton.get_decoder(), {module: name for name, module in skeleton.named_modules()}
        self.body, self.head = weights[paths[decoder]], weights[paths[skeleton.get_output_embeddings()]]
        self._parameters = inspect.signature(decoder.forward).parameters
        self._decoder = _AbsentDecoder(decoder.config, self._ops)
        skeleton.set_submodule(paths[skeleton.get_output_embeddings()], nn.Identity())
        skeleton.set_submodule(paths[decoder], self._decoder)
        fill(skeleton, weights, self._ops)

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        """One by one, as PyTorch's own arithmetic may round differently in a batch."""
        inputs = ({name: torch.from_numpy(array) for name, array in unit.arrays.items()} for unit in units)
        return torch.cat([self._rows(self._arguments(each), each["input_ids"]) for each in inputs])

    def wiring(self) -> Wiring:
        """Finds that out from a pass with idle ops, and refuses whatever our decoders would not do."""
        inputs, name = self._processor.sample.tensors, type(self._model).__name__
        self._ops.is_idle = True
        arguments = self._arguments(inputs)
        self._ops.is_idle = False
        for given in arguments.keys() & self._parameters.keys() - _UNDERSTOOD:
            if arguments[given] is not None:
                raise CheckpointError(f"{name} gives its decoder {given}, which is not supported.")
        is_pad = self._is_pad(inputs["input_ids"])
        if not torch.equal(arguments["inputs_embeds"][0].isfinite().all(dim=1), is_pad):
            raise CheckpointError(f"{name} does not simply put an image's rows in place of its placeholders.")
        positions = arguments.get("position_ids")
        if positions is not None and positions.flatten().tolist() != [*range(len(is_pad))]:
            raise CheckpointError(f"{name} has position_ids that are not supported.")
        planes = self._rows(arguments, inputs["input_ids"]).shape[1] // self._decoder.config.hidden_size
        sees_spans = self._sees_spans(arguments.get("attention_mask"), is_pad)
        return Wiring(planes, sees_spans, *self._logit_scale_and_cap())

    def _sees_spans(self, given: Any, is_pad: Tensor) -> bool:
        """A model that makes its decoder's masks must make ours: causal, or two-way within an image."""
        by_type = given if isinstance(given, Mapping) else {GLOBAL: given}
        masks = {kind: mask[0, 0] for kind, mask in by_type.items() if mask is not None and mask.ndim == 4}
        sees_spans = any(mask.triu(1).any() for mask in masks.values())
        both_ways = is_pad & is_pad[:, None] & sees_spans
        visible = torch.ones_like(both_ways).tril() | both_ways
        ours = {GLOBAL: visible}
        if window := getattr(self._decoder.config, "sliding_window", None):
            ours[WINDOWED] = visible.triu(1 - window)
        is_ours = all(kind in ours and torch.equal(mask, ours[kind]) for kind, mask in masks.items())
        if not is_ours or (sees_spans and len(masks) < len(by_type)):
            raise CheckpointError(
                f"{type(self._model).__name__} has an attention_mask that is not supported."
            )
        return sees_spans

    @torch.no_grad()
    def _logit_scale_and_cap(self) -> tuple[float, float]:
        """Of the models that share a decoder, some apply its settings for these, and some do not."""
        self._decoder.result = torch.tensor([[[_SMALL_LOGIT, _LARGE_LOGIT]]], dtype=torch.float64)
        ids = torch.zeros(1, 1, dtype=torch.int64, device=self._ops.ops.device)
        small, large = self._model(input_ids=ids, use_cache=False).logits.flatten().tolist()
        self._decoder.result = None
        scale = float(f"{small / _SMALL_LOGIT:.7g}")
        return scale, large if large < scale * _LARGE_LOGIT / 2 else 0.0

    @torch.no_grad()
    def _arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        ops = self._ops.ops
        inputs = {
            n: x.to(ops.device, ops.dtype if x.is_floating_point() else None) for n, x in inputs.items()
        }
        inputs |= {name: tensor.item() for name, tensor in inputs.items() if not tensor.ndim}  # switches
        if self._processor.has_own_positions:  # which it finds for the whole prompt
            inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1], device=ops.device)[None]
        try:
            self._model(**inputs, use_cache=False)
        except _DecoderReached as reached:
            return dict(reached.args[0])
        raise CheckpointError(f"{type(self._model).__name__} does not call its decoder.")

    def _rows(self, arguments: Mapping[str, Any], input_ids: Tensor) -> Tensor:
        embeddings = arguments["inputs_embeds"][0, self._is_pad(input_ids)]
        return planes_of(embeddings, arguments, self._decoder.config)

    def _is_pad(self, input_ids: Tensor) -> Tensor:
        return torch.isin(input_ids[0], self._processor.pad_ids).to(self._ops.ops.device)


def planes_of(embeddings: Tensor, arguments: Mapping[str, Any], text_config: Any) -> Tensor:
    """DeepStack's features come as a list for after each layer, or by the layer that they come before."""
    planes = [embeddings, *(arguments.get("deepstack_visual_embeds") or ())]
    for layer, features in (arguments.get("deepstack_features") or {}).items():
        planes += [torch.zeros_like(embeddings)] * (layer + 1 - len(planes))
        planes[layer] = planes[layer] + (features if layer else features / text_config.embedding_multiplier)
    return torch.cat(planes, dim=1)
