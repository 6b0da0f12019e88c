"""What an async engine has done, as Prometheus metrics under vLLM's names."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from foveal.engine.aio.admission import Admission
from foveal.engine.engine import Engine
from foveal.engine.request import Request

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_STEPS = [2.0**power for power in range(16)]


class Metrics:
    def __init__(self, model_name: str, engine: Engine, admission: Admission) -> None:
        self.registry = CollectorRegistry()
        self._model_name = model_name
        self.media_fetch = self._histogram("media_fetch_seconds", "Downloads, for each request that has any.")
        self.media_decode = self._histogram("media_decode_seconds", "Decoding and resizing a prompt's media.")
        self.media_encode = self._histogram("media_encode_seconds", "The vision tower's part of a step.")
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._first_token_steps = self._histogram(
            "time_to_first_token_steps", "A request's steps in the engine until its first token.", _STEPS
        )
        self.steps = 0  # that the engine has taken
        self._between_tokens = self._histogram("inter_token_latency_seconds", "Between a request's tokens.")
        self._whole = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queued = self._histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached ones too.")
        self._new_tokens = self._counter("generation_tokens", "Tokens generated.")
        self._preemptions = self._counter("num_preemptions", "Answers set back for lack of KV cache.")
        self._prefix_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up.")
        self._prefix_hits = self._counter("prefix_cache_hits", "Prompt tokens served from the cache.")
        self._unit_queries = self._counter("mm_cache_queries", "Tiles and frames in prompts.")
        self._unit_hits = self._counter("mm_cache_hits", "Tiles and frames that were not encoded again.")
        self._drafted = self._counter("spec_decode_num_draft_tokens", "Tokens drafted.")
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Drafted tokens that were right.")
        self._ended = Counter(
            "foveal:request_success",
            "Answers, by why they ended.",
            ["model_name", "finished_reason"],
            registry=self.registry,
        )
        for reason in ("stop", "length", "abort"):
            self._ended.labels(model_name, reason)
        self._progress: dict[Request, tuple[int, float]] = {}  # tokens counted, and when the last came
        gauge, load, budget = self._gauge, engine.load, admission.budget
        gauge("num_requests_running", "Answers that the model is working on.", lambda: load().running)
        gauge(
            "num_requests_waiting",
            "Requests being read or prepared, and answers in the scheduler's queue.",
            lambda: load().waiting + sum(ticket.is_waiting for ticket in list(admission.tickets)),
        )
        gauge("kv_cache_usage_perc", "The share of the KV cache in use, to 1.", lambda: load().kv_cache_usage)
        gauge("mm_cache_pinned", "Tiles and frames that answers are reading.", lambda: load().pinned_units)
        gauge(
            "request_memory_bytes",
            "Bodies, downloads and pixels that requests hold.",
            lambda: budget.input_bytes + budget.pixel_bytes,
        )

    def note(self, request: Request) -> None:
        """On the engine's thread, whenever a request has moved."""
        if (now := request.metrics.last_token_time) is not None:
            tokens = sum(detokenizer.num_tokens for detokenizer in request.detokenizers)
            counted, before = self._progress.get(request, (0, now))
            if not counted:
                self._note_prompt(request, now)
            elif tokens > counted:
                self._between_tokens.observe(now - before)
            self._new_tokens.inc(tokens - counted)
            self._progress[request] = tokens, now
        if request.finished:
            self._note_end(request)

    def _note_prompt(self, request: Request, now: float) -> None:
        metrics, prompt, first = request.metrics, request.prepared.prompt, request.sequences[0]
        self._first_token.observe(now - metrics.arrival_time)
        if request.index == 0:  # a call's later prompts wait for its own
            self._first_token_steps.observe(self.steps - request.added_at_step)
        self._queued.observe((metrics.first_scheduled_time or now) - metrics.arrival_time)
        self._prompt_tokens.inc(len(prompt.token_ids))
        self._prefix_queries.inc(len(prompt.token_ids))
        self._prefix_hits.inc(first.cached_tokens or 0)
        self._unit_queries.inc(len(prompt.units))
        self._unit_hits.inc(len(prompt.units) - len(first.encoded))

    def _note_end(self, request: Request) -> None:
        self._progress.pop(request, None)
        metrics = request.metrics
        self._whole.observe((metrics.finished_time or metrics.arrival_time) - metrics.arrival_time)
        self._drafted.inc(metrics.num_draft_tokens)
        self._accepted.inc(metrics.num_accepted_draft_tokens)
        self._preemptions.inc(sum(sequence.preemptions for sequence in request.sequences))
        for detokenizer in request.detokenizers:
            self._ended.labels(
                self._model_name, "error" if request.error else detokenizer.finish_reason
            ).inc()

    def _gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        gauge = Gauge(f"foveal:{name}", text, ["model_name"], registry=self.registry)
        gauge.labels(self._model_name).set_function(read)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(f"foveal:{name}", text, ["model_name"], registry=self.registry).labels(
            self._model_name
        )

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        family = Histogram(f"foveal:{name}", text, ["model_name"], registry=self.registry, buckets=buckets)
        return family.labels(self._model_name)
