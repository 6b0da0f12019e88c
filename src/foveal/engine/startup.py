"""Builds the parts of an engine from its options."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from foveal.core.outputs import RequestOutput
from foveal.core.step import PAGE_TOKENS
from foveal.engine.core import EngineCore
from foveal.engine.generation_config import default_params
from foveal.engine.pooler import Pooler, published_pooling, published_verdict
from foveal.errors import CheckpointError, ConfigError, RequestError
from foveal.loader.checkpoint import Checkpoint, reading
from foveal.loader.entry import open_checkpoint
from foveal.lora.store import AdapterStore
from foveal.media.limits import MediaLimits
from foveal.media.sources import MediaAccess
from foveal.models.family import Family
from foveal.models.registry import family_of, gguf_layouts, thought_syntax, tool_syntax
from foveal.ops.cuda.vision_graphs import MOST_PATCHES
from foveal.options import checks
from foveal.options.engine import EngineConfig
from foveal.options.pooling import PoolerConfig
from foveal.options.sampling import SamplingParams
from foveal.options.speculative import SpeculativeConfig
from foveal.parsers.answers import AnswerParser
from foveal.parsers.markup import Markdown, document_format
from foveal.parsers.thoughts import Thoughts
from foveal.parsers.tool_calls import ToolCallParser, ToolSyntax
from foveal.prompt.chat_template import ChatTemplate, published_template
from foveal.prompt.inputs import PromptSettings
from foveal.prompt.items import MediaOptions
from foveal.prompt.planner import Planner
from foveal.prompt.processor import Options, Processor
from foveal.scheduler.encoder_cache import EncoderCache
from foveal.scheduler.prefix_cache import PrefixCache
from foveal.scheduler.scheduler import Scheduler
from foveal.scheduler.state_cache import StateCache
from foveal.scheduler.step_plan import Budgets
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.utils.notices import stages
from foveal.worker.heads import HeadSet
from foveal.worker.in_process import start_in_process

# Patches in a step, for each thread. That is a few blocks of rows, and more would only keep streams waiting.
_THREAD_PATCHES = 512


@dataclass(frozen=True)
class ModelInfo(PromptSettings):
    width: int
    tokenizer: Tokenizer
    default_params: SamplingParams
    eos_ids: frozenset[int]
    suppressed_ids: frozenset[int]  # which its maker keeps out of answers
    missing_head: str | None  # the tensor without which it cannot generate
    has_decoder: bool
    scores_by_cosine: bool  # as an embedder does
    thoughts: Thoughts | None
    tool_syntax: type[ToolSyntax]
    document_format: Markdown | None  # if it was trained to read pages
    edge_options: Callable[[int], Options]  # those that show the model an image at a smaller size

    def without_thoughts(self, output: RequestOutput) -> str:
        """The text of its first answer."""
        no_calls = ToolCallParser(self.tool_syntax(self.tokenizer), {})
        parser = AnswerParser(no_calls, self.thoughts, output.prompt_token_ids)
        pieces = parser.push(output.outputs[0].text, is_last=True)
        return "".join(piece for piece in pieces if isinstance(piece, str))


def build(
    config: EngineConfig, trusted: bool, family: Family | None, checkpoint: Checkpoint | None
) -> tuple[ModelInfo, Planner, Pooler, AdapterStore, EngineCore]:
    """Checks all that it can before it fetches and loads the weights."""
    if family and config.uses_ranks:
        raise ConfigError(
            "A model is inspected in one process, so tensor_parallel_size, pipeline_parallel_size and "
            "distributed_executor_backend cannot be used here."
        )
    checkpoint = checkpoint or open_checkpoint(config, gguf_layouts)
    heads = HeadSet(config.heads or {}, checkpoint)
    family = family or family_of(checkpoint, heads.architectures, config.model_impl)
    processor = family.processor(checkpoint)
    has_decoder = not processor.has_text_tower
    if not has_decoder:
        _check_options_without_decoder(config)
    tokenizer = Tokenizer(
        checkpoint.vocabulary,
        processor.control_tokens,
        processor.shown_tokens,
        checkpoint.start_id,
        processor.tokenizer_source,
        processor.lowers_case,
    )
    try:
        media_options = MediaOptions.checked(processor, config.mm_processor_kwargs, config.media_io_kwargs)
        access = media_access(config, trusted)
        if (template := given_template(config.chat_template)) is not None:
            ChatTemplate(template, tokenizer, processor)
        generation, overrides = checkpoint.json("generation_config.json"), config.override_generation_config
        defaults = default_params(generation, overrides, tokenizer.id_of, checkpoint.name)
    except RequestError as error:
        raise ConfigError(str(error)) from None
    pooler_config = config.pooler_config or PoolerConfig()
    if not trusted and "max_new_tokens" in (config.override_generation_config or {}):
        raise ConfigError(
            "override_generation_config: max_new_tokens does not apply to requests; "
            "send max_tokens in each, or set max_model_len."
        )
    template = template or _published_template(checkpoint)
    with reading("modules.json or the pooling's config.json"):
        pooling = published_pooling(checkpoint, family, template)
    syntax = thought_syntax(config.reasoning_parser, family, template or "", tokenizer)
    thoughts = Thoughts.of(syntax, tokenizer) if syntax else None
    calls = tool_syntax(config.tool_call_parser, family, template or "")
    eos_ids = _eos_ids(checkpoint, tokenizer, processor)
    with reading("generation_config.json"):
        suppressed = [int(token_id) for token_id in generation.get("suppress_tokens") or ()]

    if config.uses_ranks:
        from foveal.distributed.startup import start_ranks  # One process does without it, and starts sooner.

        executor, facts, capacity = start_ranks(config, checkpoint)
    else:
        executor, facts, capacity = start_in_process(config, checkpoint, family, heads)
    cached = capacity.pages * PAGE_TOKENS
    stages.debug("The context has %d tokens, and the KV cache holds %d.", capacity.max_length, cached)
    if (dimensions := pooler_config.dimensions) and dimensions > facts.width:
        executor.close()
        raise ConfigError(f"pooler_config: dimensions={dimensions} exceeds the model's width, {facts.width}.")
    try:
        adapters = AdapterStore(config, facts.sites, checkpoint)
    except CheckpointError:
        executor.close()
        raise
    verdict = published_verdict(pooling.retrieval, tokenizer) if facts.can_score else None
    is_set_to_embed = config.runner == "pooling" or config.pooler_config is not None
    info = ModelInfo(
        max_length=capacity.max_length,
        vocab_size=facts.vocab_size,
        chat_template=template,
        item_limits=config.limit_mm_per_prompt or {},
        media_options=media_options,
        caps_media_options=not trusted,
        access=access,
        processor_cache_bytes=capacity.processor_cache_bytes,
        unit_width=facts.unit_width,
        takes_embeddings=trusted if config.enable_mm_embeds is None else config.enable_mm_embeds,
        patch_size=checkpoint.processor_settings().get("patch_size"),
        on_cpu=facts.on_cpu,
        width=facts.width,
        modalities=[*processor.markers],
        video_fps=processor.video_fps,
        tokenizer=tokenizer,
        default_params=defaults,
        eos_ids=frozenset(token_id for token_id in eos_ids if token_id < facts.vocab_size),
        suppressed_ids=frozenset(token_id for token_id in suppressed if 0 <= token_id < facts.vocab_size),
        missing_head=facts.missing_head,
        has_decoder=has_decoder,
        scores_by_cosine=not verdict and (pooling.is_embedder or is_set_to_embed or bool(facts.missing_head)),
        thoughts=thoughts,
        tool_syntax=calls,
        document_format=document_format(family.document_format, tokenizer),
        edge_options=partial(processor.edge_options, config.mm_processor_kwargs or {}),
    )
    encode_budget = config.ranks * MOST_PATCHES
    if facts.on_cpu:
        encode_budget = min(encode_budget, max(2 * config.ranks, torch.get_num_threads()) * _THREAD_PATCHES)
    speculative = config.speculative_config or (SpeculativeConfig() if facts.is_native else None)
    most_drafts = speculative.num_speculative_tokens if speculative else 0
    # A draft needs the last token, so a GPU's next step cannot then be planned before that is known.
    flight = (1, False) if most_drafts and executor.runs_ahead else (executor.depth, executor.runs_ahead)
    budgets = Budgets(
        config.max_num_seqs, config.max_num_batched_tokens, encode_budget, *flight, facts.sees_spans
    )
    caches = PrefixCache(capacity.pages), EncoderCache(capacity.unit_rows)
    states = StateCache(capacity.states, config.enable_prefix_caching) if capacity.states else None
    scheduler = Scheduler(budgets, *caches, config.enable_prefix_caching and has_decoder, states)
    return (
        info,
        Planner(tokenizer, processor, info),
        Pooler(pooler_config, pooling, facts.head_names, facts.width, verdict, has_decoder),
        adapters,
        EngineCore(scheduler, executor, tokenizer, info.eos_ids, info.max_length, config.seed, most_drafts),
    )


def _check_options_without_decoder(config: EngineConfig) -> None:
    given = {
        "runner='generate'": config.runner == "generate",
        "heads": config.heads,
        "pooling_type": config.pooler_config and config.pooler_config.pooling_type,
        "tensor or pipeline parallelism (use data_parallel_size)": config.uses_ranks,
    }
    if names := [name for name, value in given.items() if value]:
        raise ConfigError(f"{config.model} has no decoder, so it runs without {' and '.join(names)}.")


def given_template(template: str | None) -> str | None:
    is_file = template is not None and os.path.isfile(template)  # noqa: PTH113 - Path fails on long text
    try:
        return Path(str(template)).read_text(encoding="utf-8-sig") if is_file else template
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"chat_template: {template} cannot be read as UTF-8 text: {error}") from error


def media_access(config: EngineConfig, any_local_file: bool) -> MediaAccess:
    root = Path(config.allowed_local_media_path).expanduser() if config.allowed_local_media_path else None
    if root is not None and not root.is_dir():
        raise ConfigError(f"allowed_local_media_path={str(root)!r} is not a folder.")
    limits = checks.mapping("media_limits", config.media_limits, MediaLimits._options)
    return MediaAccess(root, any_local_file, tuple(config.allowed_media_domains or ()), MediaLimits(**limits))


@reading("The file that holds the chat template")
def _published_template(checkpoint: Checkpoint) -> str | None:
    source = checkpoint.vocabulary
    first, second = (checkpoint, source) if checkpoint.has_own_template else (source, checkpoint)
    template = published_template(first) or published_template(second)
    names_tokens = source.has("tokenizer_config.json") or source.has("special_tokens_map.json")
    if not names_tokens and any(name in (template or "") for name in ("bos_token", "eos_token")):
        raise CheckpointError(
            f"{source.name} has no tokenizer_config.json, which names its chat template's tokens. "
            "Copy it from the base model, or name that model in tokenizer= (--tokenizer)."
        )
    return template


def _eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, processor: Processor) -> list[int]:
    tokens = [tokenizer.named_tokens.get("eos_token"), *processor.stop_tokens]
    with reading("generation_config.json or config.json"):
        settings = checkpoint.json("generation_config.json") or checkpoint.config
        if (listed := settings.get("eos_token_id")) is None:
            listed = (settings.get("text_config") or {}).get("eos_token_id")
        ids = [
            *(listed if isinstance(listed, list) else [listed]),
            *map(tokenizer.id_of, filter(None, tokens)),
        ]
        return [token_id for token_id in ids if token_id is not None and token_id >= 0]
