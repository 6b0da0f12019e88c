"""Starts the ranks, has each load its share, and gives them caches of one size."""

import pickle
from dataclasses import replace

from foveal.core.step import Executor
from foveal.distributed.executor import RankExecutor
from foveal.distributed.group import RankGroup, results
from foveal.distributed.local import LocalProcesses
from foveal.distributed.ray_actors import RayActors
from foveal.distributed.rpc import Report, convert_heads
from foveal.loader.checkpoint import Checkpoint
from foveal.ops.selection import resolved_device
from foveal.options.engine import EngineConfig
from foveal.utils.notices import notice_once, stages
from foveal.worker.memory import Capacity, ModelFacts, plan_capacity


def start_ranks(config: EngineConfig, checkpoint: Checkpoint) -> tuple[Executor, ModelFacts, Capacity]:
    heads, plain = convert_heads(config.heads or {}, pickle.dumps), replace(config, heads=None)
    checkpoint.weight_files()  # fetched once, and not by every rank
    stages.debug("Starting %d ranks, which read the weights.", config.ranks)
    kind = RayActors if config.distributed_executor_backend == "ray" else LocalProcesses
    host = kind(config.ranks, on_gpus=resolved_device(config.device) == "cuda")
    group = RankGroup(host, config.ranks)
    try:
        placements = host.placements()
        reports: list[Report] = results(
            group.call(placement.rank, "load", plain, checkpoint, heads, placement)
            for placement in placements
        )
        for report in reports:
            for notice in report.notices:
                notice_once(notice)
        # Every rank needs every page, so the caches must fit the fullest memory.
        page_bytes = max(
            sum(reports[rank].facts.page_bytes for rank in each.neighbours) for each in placements
        )
        state_bytes = max(
            sum(reports[rank].facts.state_bytes for rank in each.neighbours) for each in placements
        )
        facts = replace(reports[0].facts, page_bytes=page_bytes, state_bytes=state_bytes)
        capacity = plan_capacity(config, facts, min(group.call_all("free_bytes")))
        group.call_all("allocate", capacity.pages, capacity.states)
    except BaseException:
        group.end()
        raise
    return RankExecutor(group, config.pipeline_parallel_size), facts, capacity
