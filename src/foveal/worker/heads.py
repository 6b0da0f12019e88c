"""Finds the heads that go with a checkpoint, and loads their tensors."""

import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points

import torch

from foveal.core.heads import Head, HeadFunction
from foveal.errors import ConfigError
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.utils.notices import notice_once

_GROUP = "foveal.heads"
BUILT_IN_TASKS = ("embed", "token_embed")


class HeadSet:
    def __init__(self, given: Mapping[str, object], checkpoint: Checkpoint) -> None:
        """A head may be given by its import path, as "module:name"."""
        self._config = checkpoint.config
        self._given = {name: _as_head(name, head) for name, head in given.items()}
        self._installed: dict[str, Head] = {}
        for point in entry_points(group=_GROUP):
            try:
                head = _as_head(point.name, point.value)
            except ConfigError as error:  # another package's fault must not stop every model
                notice_once(f"An installed head is left out. {error}")
                continue
            if not head.architectures or set(head.architectures) & set(
                self._config.get("architectures") or ()
            ):
                self._installed[point.name] = head

    @property
    def architectures(self) -> dict[str, str]:
        heads = {**self._installed, **self._given}.values()
        return {tuned: base for head in heads for tuned, base in head.architectures.items()}

    @property
    def takes_tensors(self) -> bool:
        return any(head.prefix for head in {**self._installed, **self._given}.values())

    def load(self, weights: Weights) -> dict[str, HeadFunction]:
        fitting = {
            name: head
            for name, head in self._installed.items()
            if head.architectures or head.prefix is None or weights[head.prefix].has_any()
        }
        loaded = {}
        for name, head in {**fitting, **self._given}.items():
            try:
                loaded[name] = self._load(name, head, weights)
            except ConfigError as error:
                if name in self._given:
                    raise
                notice_once(f"An installed head is left out. {error}")
        return loaded

    def _load(self, name: str, head: Head, weights: Weights) -> HeadFunction:
        try:
            function = head.build(self._config)
        except Exception as error:
            raise ConfigError(f"heads[{name!r}] could not be built: {error!r}") from error
        if not callable(function):
            raise ConfigError(f"heads[{name!r}] must build a function or a torch module.")
        if not isinstance(function, torch.nn.Module):
            if head.prefix is not None:
                raise ConfigError(f"heads[{name!r}] has a prefix, so it must build a torch module.")
            return function
        if head.prefix is not None:
            scope, state = weights[head.prefix], function.state_dict()
            function.load_state_dict(
                {
                    key: scope.stored(key, *own.shape, floats=own.is_floating_point())
                    for key, own in state.items()
                }
            )
        return function.to(weights.backend.device).eval()


def _as_head(name: str, given: object) -> Head:
    if not isinstance(name, str) or name in BUILT_IN_TASKS:
        raise ConfigError(f"heads: {name!r} cannot be a head's name.")
    try:
        head = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except Exception as error:  # importing runs the module
        raise ConfigError(f"heads[{name!r}]: {given} cannot be imported: {error}") from error
    if isinstance(head, Head):
        return head
    if not callable(head) or isinstance(head, type):
        raise ConfigError(f"heads[{name!r}] must be a function, a torch module or a foveal.Head.")
    return Head(lambda _: head)
