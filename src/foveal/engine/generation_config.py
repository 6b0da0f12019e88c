"""What a request gets where it says nothing: the model's generation config, with the user's overrides."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from foveal.errors import CheckpointError, RequestError, naming
from foveal.loader.checkpoint import Json
from foveal.options import checks
from foveal.options.sampling import SamplingParams
from foveal.parsers.markup import writes_tags

COMMAND_MAX_TOKENS = 512
_PUBLISHED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")
_OVERRIDDEN = (*_PUBLISHED, "presence_penalty", "frequency_penalty", "skip_special_tokens")
_Lookup = Callable[[str], object]  # from a token to its id, or to None


def default_params(
    generation: Json, overrides: Mapping[str, Any] | None, id_of: _Lookup, model: str
) -> SamplingParams:
    values = _respelt({name: generation.get(name) for name in _PUBLISHED})
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    if writes_tags(id_of):
        values = {"skip_special_tokens": False, "max_tokens": None, **values}
    try:
        params = SamplingParams(**values)
    except RequestError as error:
        raise CheckpointError(f"generation_config.json of {model}: {error}") from None
    changes = _respelt(checks.mapping("override_generation_config", overrides, _OVERRIDDEN))
    with naming("override_generation_config"):
        return replace(params, **changes)


def command_defaults(overrides: Mapping[str, Any] | None, id_of: _Lookup) -> dict[str, Any]:
    """A command answers greedily, and a document model as far as its context allows."""
    max_tokens = None if writes_tags(id_of) else COMMAND_MAX_TOKENS
    return {"temperature": 0.0, "max_tokens": max_tokens} | _respelt(overrides or {})


def given_sampling(sampling_params: object, **flags: Any) -> dict[str, Any]:
    """A command's `sampling_params` together with its own flags for some of them, where they are set."""
    given = dict(checks.mapping("sampling_params", sampling_params, SamplingParams._options))
    flags = {name: value for name, value in flags.items() if value is not None}
    if twice := given.keys() & flags.keys():
        raise RequestError(f"{min(twice)} is given both by itself and in sampling_params.", min(twice))
    given |= flags
    replace(SamplingParams(max_tokens=None), **given)  # refuses a bad value before the model loads
    return given


def _respelt(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace("_new", ""): value for name, value in config.items() if value is not None}
