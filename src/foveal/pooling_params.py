"""What `embed` and `encode` make of a prompt's hidden states."""

from dataclasses import dataclass

from foveal import checks

POOLING_TYPES = ("LAST", "MEAN", "CLS")


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    task: str | None = None  # "embed", "token_embed" or a head's name
    dimensions: int | None = None  # keeps only the first ones, before normalising
    use_activation: bool | None = None  # whether to normalise; false gives raw states

    def __post_init__(self) -> None:
        if self.task is not None:
            checks.text("task", self.task)
        _check_shared(self)


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """An engine's defaults. What is left out comes from the checkpoint's sentence-transformers files."""

    pooling_type: str | None = None
    dimensions: int | None = None
    use_activation: bool | None = None

    def __post_init__(self) -> None:
        if self.pooling_type not in (None, *POOLING_TYPES):
            checks.refuse("pooling_type", f"one of {', '.join(POOLING_TYPES)}", self.pooling_type)
        _check_shared(self)


def _check_shared(options: PoolingParams | PoolerConfig) -> None:
    if options.dimensions is not None:
        checks.integer("dimensions", options.dimensions, 1)
    if options.use_activation is not None:
        checks.boolean("use_activation", options.use_activation)
