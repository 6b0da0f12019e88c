"""`foveal serve --data-parallel-size`: puts replicas on Ray Serve, and a front before them."""

import asyncio
import logging
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from starlette.types import ASGIApp

from foveal.cluster.placement import anchored, anchored_options, replica_resources
from foveal.cluster.replica import Replica, ReplicaSetup
from foveal.distributed.ray_cluster import connected, resolved_address
from foveal.errors import ConfigError
from foveal.options.engine import EngineConfig
from foveal.server.settings import ServerSettings
from foveal.utils.notices import stages

_SPARE_CALLS = 256  # beside requests, which the front has already counted


@contextmanager
def loaded_replicas(
    model: str,
    settings: ServerSettings,
    options: Mapping[str, Any],
    port: int,
    replicas: int,
    address: str | None,
    loop: asyncio.AbstractEventLoop,
) -> Iterator[ASGIApp]:
    """Gives their front, which lives on the server's `loop`."""
    if settings.allow_runtime_lora_updating:
        raise ConfigError(
            "--allow-runtime-lora-updating cannot go with --data-parallel-size or --ray-address, "
            "since a replica that restarts would not have the adapters. Use --lora-modules."
        )
    config = EngineConfig.from_options(model, options)
    stages.debug("Starting %d replicas on Ray, which each load the model.", replicas)
    with connected(address):
        resources = replica_resources(replicas, config)
        setups = [
            _setup(model, settings, options, i, max(1, int(resources["num_cpus"]))) for i in range(replicas)
        ]
        # Named for the port, so that a restart replaces whatever a killed server left in a cluster.
        name = f"foveal-{socket.gethostname()}-{port}"
        try:
            with _deployed(name, setups, resources) as handles:
                yield asyncio.run_coroutine_threadsafe(_front(settings, handles), loop).result()
        finally:
            if resolved_address(address) != "local":  # a local Ray ends whole
                _stop_idle_serve()


def _setup(
    model: str, settings: ServerSettings, options: Mapping[str, Any], index: int, threads: int
) -> ReplicaSetup:
    own = anchored_options(options)
    if own.get("seed") is not None:  # or all replicas would sample the same answers
        own["seed"] += index
    modules = {name: anchored(path) for name, path in settings.lora_modules.items()}
    keyless = replace(settings, api_keys=(), lora_modules=modules)
    return ReplicaSetup(anchored(model), keyless, own, threads, front_has_keys=bool(settings.api_keys))


@contextmanager
def _deployed(name: str, setups: Sequence[ReplicaSetup], resources: dict[str, float]) -> Iterator[list[Any]]:
    """Each replica is an application, so that the front can choose among them."""
    from ray import serve

    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)  # the front reports losses, in one line
    deployment = serve.deployment(
        Replica,
        ray_actor_options=resources,
        max_ongoing_requests=setups[0].settings.max_num_queued_reqs + _SPARE_CALLS,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,  # the front has drained by then
        logging_config={"enable_access_log": False},
    )
    targets = [serve.RunTarget(deployment.bind(s), f"{name}-{i}", None) for i, s in enumerate(setups)]
    serve.start(proxy_location="Disabled")
    try:
        yield serve.run_many(targets, wait_for_applications_running=False)
    finally:
        for target in targets:
            serve.delete(target.name)


def _stop_idle_serve() -> None:
    """Left running without proxies, it would give none to the cluster's next application."""
    from ray import serve

    if not ((status := serve.status()).applications or status.proxies):
        serve.shutdown()  # type: ignore[no-untyped-call]


async def _front(settings: ServerSettings, handles: Sequence[Any]) -> ASGIApp:
    from foveal.cluster.front import Front

    return await Front(settings, handles).start()
