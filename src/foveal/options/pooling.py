"""What `embed` and `encode` make of a prompt's hidden states."""

from dataclasses import dataclass
from typing import Annotated, Literal

from foveal.options.base import Options, Positive, Text

_Dimensions = Annotated[Positive | None, "Keep only this many of the first dimensions, before normalising."]
_Activation = Annotated[bool | None, "Normalise the result; false gives the raw states."]


@dataclass(frozen=True, kw_only=True)
class PoolingParams(Options):
    task: Annotated[Text | None, "The task is embed, token_embed or the name of a head."] = None
    dimensions: _Dimensions = None
    use_activation: _Activation = None


@dataclass(frozen=True, kw_only=True)
class PoolerConfig(Options):
    """An engine's defaults. What is left out comes from the checkpoint's sentence-transformers files."""

    _name = "pooler_config"

    pooling_type: Annotated[Literal["LAST", "MEAN", "CLS"] | None, "Pool a prompt's states this way."] = None
    dimensions: _Dimensions = None
    use_activation: _Activation = None
