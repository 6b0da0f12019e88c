"""The part of a decoder that one of several ranks holds."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from foveal.errors import ConfigError
from foveal.ops.backend import Heads


@dataclass(frozen=True)
class Shard:
    """A stage is a run of layers, whose heads and inner widths its tensor ranks divide among them."""

    rank: int = 0  # ranks are numbered stage by stage
    tensor_size: int = 1
    stages: int = 1
    all_reduce: Callable[[Tensor], Tensor] | None = None  # sums over the stage's ranks, if it has several

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def embeds(self) -> bool:
        return self.rank == 0

    @property
    def samples(self) -> bool:
        return self.rank == self.tensor_size * self.stages - 1

    def layers(self, depth: int) -> range:
        if self.stages > depth:
            raise ConfigError(f"pipeline_parallel_size={self.stages} exceeds the model's {depth} layers.")
        return range(depth * self.stage // self.stages, depth * (self.stage + 1) // self.stages)

    def part(self, count: int, each: int = 1) -> slice:
        """Of `count` blocks of `each` values. Where ranks outnumber blocks, neighbours hold the same one."""
        first, end = (count * rank // self.tensor_size for rank in (self.tensor_rank, self.tensor_rank + 1))
        return slice(first * each, max(end, first + 1) * each)

    def heads(self, heads: Heads) -> Heads:
        sizes = [
            size
            for size in range(1, heads.query + 1)
            if heads.query % size == 0 and (heads.key_value % size == 0 or size % heads.key_value == 0)
        ]
        if self.tensor_size not in sizes:
            raise ConfigError(
                f"tensor_parallel_size={self.tensor_size} does not divide the model's {heads.query} query "
                f"and {heads.key_value} key-value heads. These sizes do: {', '.join(map(str, sizes))}."
            )
        return Heads(heads.query // self.tensor_size, max(1, heads.key_value // self.tensor_size), heads.dim)

    def summed(self, part: Tensor) -> Tensor:
        return self.all_reduce(part) if self.all_reduce else part

    def once(self, term: Tensor | None) -> Tensor | None:
        """A term of a sum over the stage's ranks, which only the first may add."""
        return term if self.tensor_rank == 0 else None


WHOLE = Shard()
