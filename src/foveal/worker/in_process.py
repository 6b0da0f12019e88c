"""The executor for a model in the engine's own process."""

from concurrent.futures import Future

import torch
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.config import EngineConfig
from foveal.models.family import Family
from foveal.step import Executor, Step, StepResult
from foveal.units import Unit
from foveal.worker.capacity import Capacity
from foveal.worker.heads import HeadSet
from foveal.worker.loading import ModelFacts, load
from foveal.worker.runner import Runner


class InProcess:
    """Runs each step at once, on the thread that submits it."""

    depth = 1

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def submit(self, step: Step) -> Future[StepResult]:
        future: Future[StepResult] = Future()
        future.set_result(self.runner.execute(step))
        return future

    @torch.no_grad()
    def encode(self, unit: Unit) -> Tensor:
        return self.runner.encoder.encode([unit])[0]

    def trouble(self) -> None:
        """No failure here outlasts its step."""

    def close(self) -> None:
        """Lets go of the model even if something, such as an error's traceback, still holds the engine."""
        vars(self).pop("runner", None)


def start_in_process(
    config: EngineConfig, checkpoint: Checkpoint, family: Family, heads: HeadSet
) -> tuple[Executor, ModelFacts, Capacity]:
    loaded = load(config, checkpoint, family, heads)
    capacity = loaded.facts.capacity(config, loaded.free_bytes(config))
    runner = Runner(
        loaded.model, loaded.backend, capacity.pages, loaded.heads, capture=not config.enforce_eager
    )
    return InProcess(runner), loaded.facts, capacity
