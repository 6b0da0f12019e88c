"""`speculative_config`, under vLLM's names."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from foveal.options.base import Options


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig(Options):
    _name = "speculative_config"

    method: Annotated[Literal["ngram", "suffix"], "Both names choose the same drafter."] = "suffix"
    num_speculative_tokens: Annotated[
        int, Field(ge=0, le=64), "Draft at most this many tokens for an answer in a step; 0 turns drafts off."
    ] = 31
    prompt_lookup_min: Annotated[int | None, "This is accepted; the drafter chooses for itself."] = None
    prompt_lookup_max: Annotated[int | None, "This is accepted; the drafter chooses for itself."] = None
