"""foveal: a fast, exact inference engine for vision-language models.

The names below are the public interface. Modules not named in the docs are private.
"""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from foveal.constraints import RepetitionDetectionParams, StructuredOutputsParams
from foveal.errors import (
    CheckpointError,
    ConfigError,
    EngineError,
    FovealError,
    MediaError,
    PromptTooLongError,
    RequestError,
)
from foveal.heads import Head, HeadInput
from foveal.lora import LoRARequest
from foveal.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    MediaReport,
    PoolingOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
)
from foveal.pooling_params import PoolerConfig, PoolingParams
from foveal.sampling_params import SamplingParams

if TYPE_CHECKING:
    from foveal.batch.job import run_batch
    from foveal.engine.async_llm import AsyncLLM
    from foveal.engine.llm import LLM

__version__ = version("foveal")
__all__ = [
    "LLM",
    "AsyncLLM",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineError",
    "FovealError",
    "Head",
    "HeadInput",
    "LoRARequest",
    "Logprob",
    "MediaError",
    "MediaReport",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptTooLongError",
    "RepetitionDetectionParams",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "run_batch",
]

# These import torch, which takes seconds that `foveal --help` should not.
_LAZY = {"LLM": "foveal.engine.llm", "AsyncLLM": "foveal.engine.async_llm", "run_batch": "foveal.batch.job"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'foveal' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
