"""Turns a `LoRARequest` into the adapter that its files hold now."""

import os
import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

from foveal.core.lora import ADAPTER_SETTINGS, ADAPTER_TENSORS, Adapter, LoRARequest
from foveal.errors import CheckpointError, RequestError
from foveal.loader.checkpoint import Checkpoint, stamp_of
from foveal.lora.base_tensors import BaseTensors
from foveal.lora.peft import MAX_RANK, read_adapter
from foveal.lora.sites import Sites
from foveal.options import checks
from foveal.options.engine import EngineConfig


class AdapterStore:
    """Keeps the latest `max_loras` in memory. Safe to call from several threads."""

    def __init__(self, config: EngineConfig, sites: Sites, base: Checkpoint) -> None:
        self._config, self._sites, self._base = config, sites, BaseTensors(base, sites)
        self._kept: OrderedDict[str, tuple[Checkpoint, object, Adapter]] = OrderedDict()
        self._path_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()  # for the two tables only, so that a slow adapter delays no other
        self.own: Adapter | None = None
        """The one in the model's own folder, which applies where a request names no other."""
        if base.holds_adapter and config.enable_lora:
            try:
                self.own = self._read(base)
            except CheckpointError as error:
                raise CheckpointError(
                    f"{base.name} holds a LoRA adapter, which was not loaded: {error} "
                    "With enable_lora=False, the model runs without it."
                ) from error

    def needs_download(self, request: object) -> bool:
        if not isinstance(request, LoRARequest):
            return False
        path = os.fspath(request.lora_path)
        return path not in self._kept and not os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112 - never raise

    def get(self, request: object) -> Adapter:
        if isinstance(request, Adapter):  # a server holds on to those that it has loaded
            return request
        if not isinstance(request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest", request)
        if not self._config.enable_lora:
            raise RequestError("lora_request cannot be used, as enable_lora is false.", "lora_request")
        path = os.fspath(request.lora_path)
        with self._lock:
            path_lock = self._path_locks.setdefault(path, threading.Lock())
        try:
            with path_lock:
                return self._current(path)
        except (CheckpointError, OSError) as error:
            with self._lock:
                self._kept.pop(path, None)
            raise RequestError(
                f"The adapter {request.lora_name!r} was not loaded: {error}", "lora_request"
            ) from error

    def _current(self, path: str) -> Adapter:
        with self._lock:
            kept = self._kept.get(path)
        source, stamp, adapter = kept or (Checkpoint(path), None, None)
        now = [stamp_of(source.file(name)) for name in (ADAPTER_SETTINGS, ADAPTER_TENSORS)]
        if adapter is None or stamp != now:
            adapter = self._read(source)
        with self._lock:
            self._kept[path] = source, now, adapter
            self._kept.move_to_end(path)
            if len(self._kept) > self._config.max_loras:
                self._kept.popitem(last=False)
        return adapter

    def _read(self, source: Checkpoint) -> Adapter:
        rank, file = min(MAX_RANK, self._config.max_lora_rank or MAX_RANK), source.file(ADAPTER_TENSORS)
        adapter = read_adapter(source.json(ADAPTER_SETTINGS), file, self._sites, rank, self._base)
        if adapter.tower_digest and not self._config.enable_tower_connector_lora:
            raise CheckpointError(
                "it updates the tower or the connector, and enable_tower_connector_lora is false"
            )
        return adapter
