"""Mixtures of experts: reading them in each layout that is published, and Qwen's feed-forward."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from foveal.errors import CheckpointError
from foveal.layers.decoder import DecoderConfig
from foveal.layers.layer import GatedMlp
from foveal.layers.weights import Weights
from foveal.ops.backend import Backend, Experts, Packed
from foveal.ops.coded import Matrix, as_floats


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    chosen: int  # for each token
    inner_width: int
    shared_width: int = 0  # of an expert that every token passes

    def __post_init__(self) -> None:
        if not 0 < self.chosen <= self.count:
            raise CheckpointError(f"config.json gives each token {self.chosen} of {self.count} experts.")


def read_experts(weights: Weights, sizes: ExpertSizes, width: int) -> Packed:
    """`weights` has `experts`. Tensor ranks divide the inner width of each."""
    scope, count, inner = weights["experts"], sizes.count, sizes.inner_width
    own = weights.shard.part(inner)

    def matrices(index: int, shapes: Mapping[str, tuple[int, int]]) -> Iterator[Matrix]:
        """Qwen3-VL's stacks have their last two axes swapped. Of its two shapes, one at most is square."""
        names = {name if name in scope else f"{index}.{name}.weight": shapes[name] for name in shapes}
        is_swapped = any(scope.shape_of(name)[-2:] == (b, a) != (a, b) for name, (a, b) in names.items())
        for name, (a, b) in names.items():
            shape = (b, a) if is_swapped else (a, b)
            matrix = (
                scope.of_stack(name, index, count, *shape) if name in shapes else scope.weight(name, *shape)
            )
            yield as_floats(matrix).T if is_swapped else matrix

    def whole(index: int) -> tuple[Matrix, ...]:
        last = {"down_proj": (width, inner)}
        if "gate_up_proj" not in scope and f"{index}.gate_up_proj.weight" not in scope:
            shapes = {"gate_proj": (inner, width), "up_proj": (inner, width)} | last
            return tuple(scope.weight(f"{index}.{name}.weight", *shapes[name]) for name in shapes)
        gate_up, down = matrices(index, {"gate_up_proj": (2 * inner, width)} | last)
        return gate_up[:inner, :], gate_up[inner:, :], down

    def read() -> Iterator[tuple[Matrix, Matrix, Matrix]]:
        """One at a time, so that the file's pages do not stay resident."""
        for gate, up, down in map(whole, range(count)):
            yield gate[own, :], up[own, :], down[:, own]

    return weights.experts(read)


class SparseMlp:
    def __init__(self, config: DecoderConfig, sizes: ExpertSizes, weights: Weights) -> None:
        """`weights` has `post_attention_layernorm` and `mlp`."""
        self._shard, scope = weights.shard, weights["mlp"]
        norm = weights.rms_norm("post_attention_layernorm", config.width, config.eps, config.norm_offset)
        # A rounded router would choose other experts.
        gates = {"gate": sizes.count} | ({"shared_expert_gate": 1} if sizes.shared_width else {})
        self._router = scope.unquantized().fused(gates, config.width, bias=False)
        self._experts = Experts(
            read_experts(scope, sizes, config.width), sizes.chosen, norm, config.activation
        )
        self._shared = None
        if sizes.shared_width:
            shared = replace(config, inner_width=sizes.shared_width)
            self._shared = GatedMlp(shared, weights, mlp="mlp.shared_expert").own_part

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None) -> Tensor:
        scores = ops.linear(x, self._router, norm=self._experts.norm)
        shared = self._shared(ops, x) if self._shared else None
        return self._shard.summed(ops.moe(x, self._experts, scores, shared, self._shard.once(residual)))
