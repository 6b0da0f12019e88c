"""Carries users' heads to the ranks, which import their code."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

from foveal.errors import ConfigError


def pack_heads(heads: Mapping[str, object]) -> dict[str, bytes]:
    return {name: _converted(name, pickle.dumps, head) for name, head in heads.items()}


def unpack_heads(parcels: Mapping[str, bytes]) -> dict[str, object]:
    return {name: _converted(name, pickle.loads, parcel) for name, parcel in parcels.items()}


def _converted(name: str, convert: Callable[[Any], Any], head: object) -> Any:
    try:
        return convert(head)
    except Exception as error:  # a head's own code runs in both directions
        raise ConfigError(
            f"heads[{name!r}] cannot be imported by the ranks ({error}). Define it at the top level of "
            'a module other than the running script, or give it as "module:name".'
        ) from error
