"""The executor for a model in the engine's own process."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.config import EngineConfig
from foveal.errors import EngineError
from foveal.models.family import Family
from foveal.step import Executor, Step, StepResult
from foveal.units import Unit
from foveal.worker.capacity import Capacity
from foveal.worker.cuda_runner import CudaRunner
from foveal.worker.heads import HeadSet
from foveal.worker.loading import ModelFacts, load
from foveal.worker.model_runner import ModelRunner

_Result = TypeVar("_Result")


class InProcess:
    """Runs each step at once, on the thread that submits it."""

    depth, runs_ahead = 1, False

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self._device_error: str | None = None

    def submit(self, step: Step) -> Future[StepResult]:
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
            self.runner.synchronize()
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


class Overlapped(InProcess):
    """Only launches a step, so that the next is planned and launched while the device works."""

    depth, runs_ahead = 2, True
    runner: CudaRunner

    def submit(self, step: Step) -> Future[StepResult]:
        return _Launched(partial(self._watched, self._watched(self.runner.launch, step)))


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
    capacity = loaded.facts.capacity(config, loaded.free_bytes(config))
    parts = loaded.model, loaded.backend, capacity.pages, loaded.heads
    executor = (
        Overlapped(CudaRunner(*parts)) if loaded.backend.is_asynchronous else InProcess(ModelRunner(*parts))
    )
    return executor, loaded.facts, capacity
