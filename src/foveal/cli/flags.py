"""The engine's options as flags, which every command that loads a model takes."""

import json
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, TypeVar

import click

from foveal.cli.vllm_flags import respelt
from foveal.config import WITHOUT_EFFECT, EngineConfig
from foveal.errors import ConfigError, RequestError
from foveal.sampling_params import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
_Command = TypeVar("_Command", bound=Callable[..., Any])


class Json(click.ParamType):  # type: ignore[type-arg]
    name = "json"

    def __init__(self, *, or_text: bool = False) -> None:
        self._or_text = or_text

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError as error:
            return value if self._or_text else self.fail(f"not valid JSON: {error}", param, ctx)


class Amount(click.ParamType):  # type: ignore[type-arg]
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""

    name = "integer"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", str(value))):
            return click.INT.convert(value, param, ctx)
        unit = (1000 if found[2].islower() else 1024) ** ("kmg".index(found[2].lower()) + 1)
        return int(Fraction(found[1]) * unit)


_SHORT = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"]}
_FLAGS: Mapping[str, tuple[Any, str]] = {
    "tokenizer": (str, "Take the tokenizer from another folder or hub model."),
    "revision": (str, "A branch, tag or commit on the hub."),
    "trust_remote_code": (bool, "Accepted; no remote code is ever run."),
    "hf_overrides": (Json(), "Values that replace those of config.json."),
    "chat_template": (str, "A Jinja template, or a file with one."),
    "device": (str, "auto, cpu, or another PyTorch device."),
    "dtype": (str, "auto (16-bit kernels), or float32 for full precision."),
    "quantization": (str, "int8 or int4: round the decoder's weights as they load, to decode faster."),
    "tensor_parallel_size": (int, "Ranks that divide each layer of the decoder among them."),
    "pipeline_parallel_size": (int, "Stages that each take a run of the decoder's layers."),
    "distributed_executor_backend": (str, "Where ranks live: mp (local processes, the default) or ray."),
    "seed": (int, "Seeds requests that bring no seed."),
    "max_model_len": (Amount(), "The context, in tokens."),
    "max_num_seqs": (int, "Answers generated at once."),
    "max_num_batched_tokens": (Amount(), "Tokens computed in one step."),
    "gpu_memory_utilization": (float, "The share of a GPU's memory to use."),
    "kv_cache_memory_bytes": (Amount(), "The size of the KV cache."),
    "enforce_eager": (bool, "Call ops one by one instead of replaying a recorded step."),
    "enable_prefix_caching": (bool, "Reuse the keys and values of earlier prompts (on by default)."),
    "mm_processor_cache_gb": (float, "Memory for cached tiles and frames; 0 turns that cache off."),
    "limit_mm_per_prompt": (Json(), 'Items in a prompt, such as {"image": 4}.'),
    "mm_processor_kwargs": (Json(), 'Resolution and frames, such as {"do_image_splitting": false}.'),
    "media_io_kwargs": (Json(), 'How media is read, such as {"video": {"start": 10, "end": 20}}.'),
    "media_limits": (Json(), 'Ceilings on one item, such as {"max_pixels": 50000000}.'),
    "allowed_local_media_path": (str, "Read local media only under this folder."),
    "allowed_media_domains": (list, "Fetch media only from this host; may be repeated."),
    "enable_mm_embeds": (bool, "Accept precomputed image_embeds."),
    "runner": (str, "auto, generate or pooling; one engine serves both."),
    "convert": (str, "auto, none or embed; never needed."),
    "pooler_config": (Json(), 'Defaults for embeddings, such as {"pooling_type": "MEAN"}.'),
    "heads": (Json(), 'Custom heads by import path, such as {"pointer": "my_package:head"}.'),
    "enable_lora": (bool, "Accept LoRA adapters (on by default)."),
    "enable_tower_connector_lora": (bool, "Accept adapters that update the vision side (on by default)."),
    "max_loras": (int, "Adapters kept in memory between requests."),
    "max_lora_rank": (int, "Refuse adapters of a higher rank."),
}


class EngineCommand(click.Command):
    """For `engine_flags`. It takes vLLM's spellings, and a value that suits no model is a usage error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        json_flags = [flag for param in self.params if isinstance(param.type, Json) for flag in param.opts]
        return super().parse_args(ctx, respelt(args, self.params, json_flags))

    def invoke(self, ctx: click.Context) -> Any:
        given = ctx.params
        try:
            EngineConfig.from_options(given["model"], {name: given[name] for name in _FLAGS})
            SamplingParams(**{name: given[name] for name in ("temperature", "max_tokens") if name in given})
        except (ConfigError, RequestError) as error:
            raise click.UsageError(str(error)) from None
        return super().invoke(ctx)


def engine_flags(command: _Command) -> _Command:
    """The command gets them as keywords that `LLM` takes, None where a flag is not given."""
    for name, (kind, text) in reversed(list(_FLAGS.items())):
        flag = _dashed(name)
        if kind is bool:
            option = click.option(f"--{flag}/--no-{flag}", default=None, help=text)
        else:
            many = kind is list
            spellings = f"--{flag}", *_SHORT.get(name, ())
            option = click.option(*spellings, type=str if many else kind, multiple=many, help=text)
        command = option(command)
    # vLLM's other flags reach the engine too, which answers each by name.
    for name in WITHOUT_EFFECT:
        is_switch = name.startswith(("enable_", "disable_", "skip_"))
        kind = {"is_flag": True} if is_switch else {"type": Json(or_text=True)}
        command = click.option(f"--{_dashed(name)}", default=None, hidden=True, **kind)(command)
    return command


def answer_flags(command: _Command) -> _Command:
    """Those that `ask` and `chat` share."""
    for option in (
        click.option("--system", help="A system message."),
        click.option("--temperature", default=0.0, show_default=True, help="0 takes the likeliest token."),
        click.option("--max-tokens", default=512, show_default=True, help="The longest answer."),
        click.option(
            "-m", "--model", default=DEFAULT_MODEL, show_default=True, help="A hub name or a folder."
        ),
    ):
        command = option(command)
    return command


def _dashed(name: str) -> str:
    return name.replace("_", "-")
