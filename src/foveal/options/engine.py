"""The options of an engine, under vLLM's names. Each is honoured, or refused by name."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, InstanceOf

from foveal.errors import ConfigError
from foveal.options import checks
from foveal.options.base import AnyDict, DictOf, ListOf, NonNegative, Options, Positive, Text, checked_as
from foveal.options.pooling import PoolerConfig
from foveal.options.speculative import SpeculativeConfig
from foveal.utils.notices import notice_once

REQUEST_MEMORY_BYTES = 2 * 2**30  # that the requests of an async engine may hold by default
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


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return {"float": "float32", "half": "float16"}.get(name, name)


_Dtype = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
_Context = Annotated[int | None, Field(ge=2), BeforeValidator(lambda size: None if size == -1 else size)]
_Counts = DictOf[Annotated[str, checked_as(Literal["image", "video", "audio"])], NonNegative]
_Limits = InstanceOf[Mapping[str, float]]


@dataclass(kw_only=True)
class AnswerOptions(Options):
    """Those that can change an answer. A batch job stores them, and resumes only under the same."""

    tokenizer: Annotated[
        Text | None, "Take the tokenizer, and any settings that the model lacks, from another model."
    ] = None
    hf_overrides: Annotated[AnyDict | None, "Replace these values of config.json."] = None
    chat_template: Annotated[Text | None, "Use this Jinja template, or the one in this file."] = None
    dtype: Annotated[_Dtype, "The arithmetic: auto has up to 16 bits; float32 is full precision."] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "w8a8"] | None,
        "Round the decoder's weights for speed; w8a8 also speeds up images.",
    ] = None
    seed: Annotated[int | None, Field(ge=-(2**63)), "Seed the requests that bring no seed."] = None
    max_model_len: Annotated[_Context, "Limit the context to this many tokens; -1 takes what fits."] = None
    override_generation_config: Annotated[
        AnyDict | None, 'Set the defaults for sampling, as in {"skip_special_tokens": false}.'
    ] = None
    mm_processor_kwargs: Annotated[
        AnyDict | None, 'Choose the resolution and the frames, as in {"do_image_splitting": false}.'
    ] = None
    media_io_kwargs: Annotated[AnyDict | None, 'Say how media is read, as in {"video": {"end": 20}}.'] = None
    pooler_config: Annotated[PoolerConfig | None, 'Set how to embed, as in {"pooling_type": "MEAN"}.'] = None
    heads: Annotated[AnyDict | None, 'Add heads by import path, as in {"pointer": "my_package:head"}.'] = None
    reasoning_parser: Annotated[
        Text | None,
        "Read thoughts in this syntax, such as qwen3, and not in the family's own.",
    ] = None
    tool_call_parser: Annotated[
        Text | None,
        "Read and enforce tool calls in this syntax, such as hermes, and not in the family's own.",
    ] = None
    model_impl: Annotated[
        Literal["auto", "foveal", "vllm", "transformers"],
        "Use only foveal's own families, or transformers' processor and tower even where there is one.",
    ] = "auto"


@dataclass(kw_only=True)
class EngineConfig(AnswerOptions):
    """Adds the model, and options that decide only speed, placement, or whether a request is refused."""

    _is_config = True

    model: Annotated[Text, "The model is a hub name, a folder, a GGUF file, or REPO:TYPE for GGUF."]
    mmproj: Annotated[Text | None, "Take a GGUF model's tower from this file; an empty name takes none."] = (
        None
    )
    revision: Annotated[Text | None, "Load this branch, tag or commit from the hub."] = None
    trust_remote_code: Annotated[bool, "This is accepted, but no remote code is ever run."] = False
    device: Annotated[str, BeforeValidator(str), "Run on auto, cpu or another PyTorch device."] = "auto"
    tensor_parallel_size: Annotated[NonNegative, "Divide each decoder layer among this many ranks."] = 1
    pipeline_parallel_size: Annotated[Positive, "Divide the decoder's layers into this many stages."] = 1
    distributed_executor_backend: Annotated[
        Literal["uni", "mp", "ray"] | None, "Run ranks as local processes (mp, the default) or on Ray."
    ] = None
    max_num_seqs: Annotated[Positive, "Generate at most this many answers at once."] = 64
    max_num_batched_tokens: Annotated[Positive, "Compute at most this many tokens in one step."] = 1024
    gpu_memory_utilization: Annotated[float | None, Field(gt=0, le=1), "Fill this share of a GPU."] = None
    kv_cache_memory_bytes: Annotated[Positive | None, "Give the KV cache this many bytes."] = None
    enforce_eager: Annotated[bool, "Call ops one by one instead of replaying a recorded step."] = False
    speculative_config: Annotated[
        SpeculativeConfig | None, 'Set how to draft tokens; {"num_speculative_tokens": 0} turns that off.'
    ] = None
    enable_prefix_caching: Annotated[bool, "Reuse the keys and values of earlier prompts."] = True
    mm_processor_cache_gb: Annotated[
        float | None, Field(ge=0), "Give cached tiles and frames this much memory; 0 turns that cache off."
    ] = None
    limit_mm_per_prompt: Annotated[_Counts | None, 'Limit the items in a prompt, as in {"image": 4}.'] = None
    media_limits: Annotated[_Limits | None, 'Limit what one item may cost, as in {"max_frames": 64}.'] = None
    allowed_local_media_path: Annotated[Text | None, "Read local media only under this folder."] = None
    allowed_media_domains: Annotated[ListOf[Text] | None, "Fetch media only from these hosts."] = None
    enable_mm_embeds: Annotated[bool | None, "Accept image_embeds. By default, a server does not."] = None
    runner: Annotated[Literal["auto", "generate", "pooling"], "One engine serves all of these."] = "auto"
    convert: Annotated[Literal["auto", "none", "embed"], "This is accepted, but never needed."] = "auto"
    enable_lora: Annotated[bool, "Accept LoRA adapters, and apply one in the model's folder."] = True
    enable_tower_connector_lora: Annotated[bool, "Accept adapters that update the vision side."] = True
    max_loras: Annotated[Positive, "Keep this many adapters in memory between requests."] = 8
    max_lora_rank: Annotated[Positive | None, "Refuse adapters of a higher rank."] = None

    @classmethod
    def from_options(cls, model: str | os.PathLike[str], options: Mapping[str, Any]) -> Self:
        """None stands for an option's default."""
        own: dict[str, Any] = {}
        for name, value in {**options, "model": model}.items():
            if name in cls._options:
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

    def _check(self) -> None:
        self.allowed_media_domains = self.allowed_media_domains or None
        self._make_plain()
        self.tensor_parallel_size = self.tensor_parallel_size or 1  # scripts pass the number of GPUs
        if self.ranks > 1 and self.distributed_executor_backend == "uni":
            checks.refuse("distributed_executor_backend", "mp or ray for more than one rank", "uni")
        if self.uses_ranks and self.device not in ("auto", "cpu", "cuda"):
            checks.refuse("device", "auto, cpu or cuda, as each rank takes a device of its own", self.device)
        if audio := (self.limit_mm_per_prompt or {}).get("audio"):
            checks.refuse("limit_mm_per_prompt.audio", "0, as audio is not supported", audio)
