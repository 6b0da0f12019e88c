"""Takes planned prompts through decoding and the engine, for `AsyncLLM` and the server alike."""

from collections.abc import AsyncGenerator

from foveal.engine.admission import Intake, Ticket
from foveal.engine.budget import DEFAULT_MEMORY_BYTES
from foveal.engine.engine import Engine
from foveal.engine.engine_loop import EngineLoop
from foveal.engine.jobs import Job
from foveal.engine.mailbox import Mailbox
from foveal.engine.metrics import Metrics
from foveal.outputs import RequestOutput


class Dispatcher:
    def __init__(self, engine: Engine, model_name: str, memory_bytes: int = DEFAULT_MEMORY_BYTES) -> None:
        self.statistics = statistics = Metrics(model_name)
        self.intake = Intake(memory_bytes, engine.planner.settings.access.limits, statistics)
        self.loop_thread = EngineLoop(engine.core, statistics)
        self._planner = engine.planner

    def close(self) -> None:
        self.intake.close()
        self.loop_thread.stop()
        self._planner.processor_cache.clear()

    async def answer(
        self, ticket: Ticket, job: Job, request_id: str, mailbox: Mailbox
    ) -> AsyncGenerator[RequestOutput, None]:
        """Closing this aborts the request. If it does not run to its end, `ticket` must be left too."""
        prepared, claim = await ticket.prepare(job.planned, self._planner.prepare)
        ticket.is_waiting = False
        self.loop_thread.add(request_id, prepared, job.params, ticket.arrival_time, mailbox)
        del prepared  # the engine drops the pixels when the request ends, however slow its reader is
        output = None
        try:
            output = await mailbox.take()
            if claim:
                self.intake.budget.mark_read(claim)
            while not output.finished:
                yield output
                output = await mailbox.take()
        finally:
            if output is None or not output.finished:
                self.loop_thread.abort(mailbox)
        if claim:
            self.intake.budget.release(claim)
        yield output
