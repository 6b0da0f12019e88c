"""foveal: a fast, exact inference engine for vision-language models.

The names below are the public interface. Modules not named in the docs are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foveal.batch.job import run_batch
    from foveal.conversion.job import convert
    from foveal.conversion.results import ConvertedDocument
    from foveal.core.heads import Head, HeadInput
    from foveal.core.lora import LoRARequest
    from foveal.core.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        MediaReport,
        PoolingOutput,
        PoolingRequestOutput,
        RequestMetrics,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
        WatchOutput,
    )
    from foveal.engine.aio.async_llm import AsyncLLM
    from foveal.engine.llm import LLM
    from foveal.errors import (
        CheckpointError,
        ConfigError,
        EngineError,
        FovealError,
        MediaError,
        PromptTooLongError,
        RequestError,
    )
    from foveal.options.pooling import PoolerConfig, PoolingParams
    from foveal.options.sampling import SamplingParams
    from foveal.options.structured_outputs import RepetitionDetectionParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "ConvertedDocument",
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
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "WatchOutput",
    "convert",
    "run_batch",
]

# Imported on first use: torch takes seconds that `foveal --help` should not, and the command cannot
# handle Ctrl-C until this file has run.
_LIGHT = ("errors", "core.heads", "core.outputs", "core.lora", "options.pooling", "options.sampling")
_MODULES = (*_LIGHT, "engine.llm", "engine.aio.async_llm", "batch.job", "conversion.job")


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("foveal")
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := importlib.import_module(f"foveal.{module}"), name):
            return globals().setdefault(name, getattr(found, name))
    raise AttributeError(f"module 'foveal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
