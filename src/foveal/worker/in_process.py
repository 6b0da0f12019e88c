"""The executor for a model in the engine's own process."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from foveal.core.step import Executor, Step, StepResult
from foveal.core.units import Unit
from foveal.errors import EngineError
from foveal.loader.checkpoint import Checkpoint
from foveal.models.family import Family
from foveal.options.engine import EngineConfig
from foveal.worker.cuda_runner import CudaRunner
from foveal.worker.heads import HeadSet
from foveal.worker.loading import load
from foveal.worker.memory import Capacity, ModelFacts, plan_capacity
from foveal.worker.model_runner import ModelRunner

_Result = TypeVar("_Result")


class InProcess:
    """Runs each step on the thread that submits it. On a GPU it only launches the step, so that the next
    is planned and launched while the device works."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.runs_ahead = runner, isinstance(runner, CudaRunner)
        self.depth = 2 if self.runs_ahead else 1
        self.is_on_cpu = runner.backend.device.type == "cpu"
        self._device_error: str | None = None

    def submit(self, step: Step) -> Future[StepResult]:
        if isinstance(self.runner, CudaRunner):
            return _Launched(partial(self._watched, self._watched(self.runner.launch, step)))
        future: Future[StepResult] = Future()
        future.set_result(self._watched(self.runner.execute, step))
        return future

    @torch.no_grad()
    def encode(self, unit: Unit) -> Tensor:
        return self._watched(self.runner.encoder.encode, [unit])[0]

    def health_error(self) -> str | None:
        return self._device_error

    def _watched(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Probes the device after any failure: CUDA's illegal addresses and asserts last until the exit."""
        if self._device_error:
            raise EngineError(self._device_error)
        try:
            result = work(*arguments)
        except Exception:
            self._probe()
            raise
        if isinstance(result, StepResult) and (result.failed_sequences or result.failed_units):
            self._probe()
        return result

    def _probe(self) -> None:
        try:
            self.runner.backend.synchronize()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            self._device_error = f"The engine has stopped: its device failed ({cause}). Restart the process."
            raise EngineError(self._device_error) from error

    def close(self) -> None:
        """Lets go of the model even if something, such as an error's traceback, still holds the engine."""
        if hasattr(self, "runner"):
            self.runner.encoder.close()
            del self.runner
            if not self._device_error:
                torch.cuda.empty_cache()  # for other processes; it does nothing if no GPU was used


class _Launched(Future[StepResult]):
    """No thread watches the device: whoever asks for the result waits for it."""

    def __init__(self, finish: Callable[[], StepResult]) -> None:
        super().__init__()
        self._finish = finish

    def result(self, timeout: float | None = None) -> StepResult:
        if not self.done():
            self.set_result(self._finish())
        return super().result()


def start_in_process(
    config: EngineConfig, checkpoint: Checkpoint, family: Family, heads: HeadSet
) -> tuple[Executor, ModelFacts, Capacity]:
    loaded = load(config, checkpoint, family, heads)
    capacity = plan_capacity(config, loaded.facts, loaded.free_bytes(config))
    kind = CudaRunner if loaded.backend.is_asynchronous else ModelRunner
    runner = kind(loaded.model, loaded.backend, capacity.pages, loaded.heads, loaded.rebuild, capacity.states)
    return InProcess(runner), loaded.facts, capacity
