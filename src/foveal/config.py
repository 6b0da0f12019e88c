"""The options of an engine, under vLLM's names. Each is honoured, or refused by name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from foveal import checks
from foveal.errors import ConfigError, RequestError
from foveal.notices import notice_once
from foveal.pooling_params import PoolerConfig

_DTYPES = {
    "auto": "auto",
    "float32": "float32",
    "float": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
}

# vLLM's tuning options, which cannot change a result.
WITHOUT_EFFECT = (
    "block_size",
    "compilation_config",
    "disable_custom_all_reduce",
    "disable_log_stats",
    "enable_chunked_prefill",
    "max_cpu_loras",
    "mm_encoder_tp_mode",
    "mm_processor_cache_type",
    "skip_mm_profiling",
    "swap_space",
)


@dataclass(kw_only=True)
class EngineConfig:
    """docs/python-api.md describes each field."""

    model: str
    tokenizer: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False  # accepted either way: no remote code is ever run
    hf_overrides: Mapping[str, Any] | None = None
    chat_template: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    distributed_executor_backend: str | None = None
    seed: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 1024
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    enforce_eager: bool = False
    enable_prefix_caching: bool = True
    mm_processor_cache_gb: float | None = None
    limit_mm_per_prompt: Mapping[str, int] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    media_io_kwargs: Mapping[str, Mapping[str, Any]] | None = None
    media_limits: Mapping[str, float] | None = None
    allowed_local_media_path: str | None = None
    allowed_media_domains: Sequence[str] | None = None
    enable_mm_embeds: bool | None = None  # None: on in a program, off in a server
    runner: str = "auto"
    convert: str = "auto"
    pooler_config: PoolerConfig | Mapping[str, Any] | None = None
    heads: Mapping[str, Any] | None = None
    enable_lora: bool = True
    enable_tower_connector_lora: bool = True
    max_loras: int = 8
    max_lora_rank: int | None = None

    @classmethod
    def from_options(cls, model: str | os.PathLike[str], options: Mapping[str, Any]) -> Self:
        """None stands for an option's default."""
        own: dict[str, Any] = {}
        for name, value in {**options, "model": model}.items():
            if name in {field.name for field in fields(cls)}:
                if value is not None or name == "model":
                    own[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
            elif name in WITHOUT_EFFECT:
                if value is not None:
                    notice_once(f"{name} has no effect in foveal.")
            else:
                raise ConfigError(f"{name} is not an option of foveal.")
        return cls(**own)

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def uses_ranks(self) -> bool:
        """Whether the model lives in other processes."""
        return self.ranks > 1 or self.distributed_executor_backend == "ray"

    def __post_init__(self) -> None:
        try:
            self._check()
            self._check_ranks()
        except RequestError as error:
            raise ConfigError(str(error)) from None

    def _check_ranks(self) -> None:
        # Scripts pass the number of GPUs, which may be 0.
        self.tensor_parallel_size = checks.integer("tensor_parallel_size", self.tensor_parallel_size, 0) or 1
        self.pipeline_parallel_size = checks.integer("pipeline_parallel_size", self.pipeline_parallel_size, 1)
        backends = ("mp", "ray") if self.ranks > 1 else ("uni", "mp", "ray")
        if (backend := self.distributed_executor_backend) not in (None, *backends):
            checks.refuse("distributed_executor_backend", f"one of {', '.join(backends)}", backend)
        if self.uses_ranks and self.device not in ("auto", "cpu", "cuda"):
            checks.refuse("device", "auto, cpu or cuda, as each rank takes a device of its own", self.device)

    def _check(self) -> None:
        self.device, dtype = str(self.device), str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPES.get(dtype) or checks.refuse("dtype", f"one of {', '.join(_DTYPES)}", self.dtype)
        if self.quantization not in (None, "int8", "int4"):
            checks.refuse("quantization", "int8 or int4", self.quantization)
        checks.text("model", self.model)
        for name in ("tokenizer", "revision", "chat_template", "allowed_local_media_path"):
            if getattr(self, name) is not None:
                checks.text(name, getattr(self, name))
        for name in (
            "trust_remote_code",
            "enforce_eager",
            "enable_prefix_caching",
            "enable_lora",
            "enable_tower_connector_lora",
        ):
            checks.boolean(name, getattr(self, name))
        for name in (
            "max_num_seqs",
            "max_num_batched_tokens",
            "kv_cache_memory_bytes",
            "max_loras",
            "max_lora_rank",
        ):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), 1))
        if self.max_model_len is not None:  # -1 is vLLM's "as much as fits"
            self.max_model_len = (
                None if self.max_model_len == -1 else checks.integer("max_model_len", self.max_model_len, 2)
            )
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed, -(2**63))
        if self.gpu_memory_utilization is not None:
            checks.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        if self.mm_processor_cache_gb is not None:
            checks.number("mm_processor_cache_gb", self.mm_processor_cache_gb, 0)
        if self.enable_mm_embeds is not None:
            checks.boolean("enable_mm_embeds", self.enable_mm_embeds)
        for name, choices in (
            ("runner", ("auto", "generate", "pooling")),
            ("convert", ("auto", "none", "embed")),
        ):
            if getattr(self, name) not in choices:
                checks.refuse(name, f"one of {', '.join(choices)}", getattr(self, name))
        checks.mapping("heads", self.heads)
        checks.mapping("hf_overrides", self.hf_overrides)
        limits = checks.mapping("limit_mm_per_prompt", self.limit_mm_per_prompt, ("image", "video", "audio"))
        for modality, limit in limits.items():
            checks.integer(f"limit_mm_per_prompt.{modality}", limit, 0, 0 if modality == "audio" else None)
        for domain in checks.items("allowed_media_domains", self.allowed_media_domains or []):
            checks.text("allowed_media_domains", domain)
