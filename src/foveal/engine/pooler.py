"""Works out what a pooling request asks for, from its parameters, the engine's and the checkpoint's."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeVar

from foveal.core.step import HeadCall, Pool, Verdict
from foveal.errors import RequestError
from foveal.loader.checkpoint import Checkpoint
from foveal.models.family import Family
from foveal.options import checks
from foveal.options.pooling import PoolerConfig, PoolingParams
from foveal.prompt.retrieval import Retrieval
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.worker.heads import BUILT_IN_TASKS

_MODES = {
    "lasttoken": "LAST",
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "cls": "CLS",
    "cls_token": "CLS",
}
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Published:
    """What a checkpoint's sentence-transformers files say of its embeddings."""

    retrieval: Retrieval
    pooling_type: str = "LAST"
    normalize: bool = True
    unsupported: str | None = None
    is_embedder: bool = True


def published_pooling(checkpoint: Checkpoint, family: Family, template: str | None) -> Published:
    wrapper = checkpoint.json("config_sentence_transformers.json")
    prompt = wrapper.get("default_prompt_name")
    retrieval = family.retrieval(checkpoint, template, (wrapper.get("prompts") or {}).get(prompt))
    modules = checkpoint.json_list("modules.json")
    paths = {str(module.get("type")).rpartition(".")[2]: module.get("path") for module in modules}
    if "Pooling" not in paths and not checkpoint.has("1_Pooling/config.json"):
        return Published(retrieval, is_embedder=bool(retrieval.instruction))
    file = f"{paths.get('Pooling', '1_Pooling')}/config.json"
    if checkpoint.text(file) is None:
        checkpoint.file(file)  # fetches it, or refuses
    settings = checkpoint.json(file)
    named = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key in settings
        if key.startswith("pooling_mode_") and settings[key]
    ]
    mode = named if isinstance(named, str) else " and ".join(named)
    others = [f"the module {kind}" for kind in paths if kind not in ("Transformer", "Pooling", "Normalize")]
    if prompt and not (retrieval.instruction and _MODES.get(mode) == "LAST"):
        applied = "leaving out" if settings.get("include_prompt") is False else "adding"
        others += [f"{applied} the default prompt {prompt!r}"]
    others += [] if mode in _MODES else [f"the pooling mode {mode}"]
    normalize = "Normalize" in paths or not modules
    return Published(retrieval, _MODES.get(mode, "LAST"), normalize, " and ".join(others) or None)


def published_verdict(retrieval: Retrieval, tokenizer: Tokenizer) -> Verdict | None:
    match [tokenizer.id_of(token) for token in retrieval.verdict_tokens or ()]:
        case [int(yes), int(no)]:
            return Verdict(yes, no)
    return None


@dataclass(frozen=True)
class Pooler:
    config: PoolerConfig
    published: Published
    heads: Collection[str]
    width: int
    verdict: Verdict | None = None
    has_decoder: bool = True

    def scoring(self) -> Verdict:
        if self.verdict is None:
            raise RequestError(
                "This model cannot score. Load a reranker, such as Qwen3-VL-Reranker, or an embedding "
                "model. With runner='pooling', any model scores by the cosine of its embeddings.",
                "model",
            )
        return self.verdict

    def readout(self, params: object, task: str | None) -> Pool | HeadCall:
        if not isinstance(params, PoolingParams):
            checks.refuse("pooling_params", "a PoolingParams", params)
        if None not in (task, params.task) and task != params.task:
            raise RequestError(f"The task is {task!r}, but pooling_params says {params.task!r}.", "task")
        task = _first(task, params.task, default="token_embed" if self.has_decoder else "embed")
        if task != "embed" and not self.has_decoder:
            raise RequestError(
                "This model gives one vector for each input, so its only task is embed.", "task"
            )
        if task not in (tasks := [*BUILT_IN_TASKS, *self.heads]):
            checks.refuse("task", f"one of {', '.join(tasks)}", task)
        if task in self.heads:
            for name in ("dimensions", "use_activation"):
                if getattr(params, name) is not None:
                    raise RequestError(f"{name} does not apply to the head {task!r}.", name)
            return HeadCall(task)

        config, published = self.config, self.published
        dimensions = checks.integer(
            "dimensions", params.dimensions or config.dimensions or self.width, 1, self.width
        )
        if task == "token_embed":
            return Pool("ALL", _first(params.use_activation, config.use_activation, default=True), dimensions)
        if published.unsupported and config.pooling_type is None:
            raise RequestError(
                f"This checkpoint's embeddings need {published.unsupported}, which is not supported. "
                "To pool without it, set pooling_type in pooler_config.",
                "task",
            )
        normalize = _first(params.use_activation, config.use_activation, default=published.normalize)
        return Pool(config.pooling_type or published.pooling_type, normalize, dimensions)


def _first(*values: _Value | None, default: _Value) -> _Value:
    return next((value for value in values if value is not None), default)
