"""What the engine has done for one caller's request, over all of its prompts."""

from dataclasses import dataclass, field

from foveal.core.outputs import RequestOutput


@dataclass
class Tally:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    queue_seconds: float | None = None  # from its arrival until its first step
    first_token_seconds: float | None = None
    _prompts: set[int] = field(default_factory=set)

    def add(self, index: int, new: RequestOutput) -> None:
        self.new_tokens += sum(len(answer.token_ids) for answer in new.outputs)
        if index not in self._prompts:
            self._prompts.add(index)
            self.prompt_tokens += len(new.prompt_token_ids)
            self.cached_tokens += new.num_cached_tokens
        times = new.metrics
        if self.queue_seconds is None and times.first_scheduled_time:
            self.queue_seconds = times.first_scheduled_time - times.arrival_time
        if self.first_token_seconds is None and times.first_token_time:
            self.first_token_seconds = times.first_token_time - times.arrival_time

    def include(self, part: "Tally") -> None:
        self.prompt_tokens += part.prompt_tokens
        self.cached_tokens += part.cached_tokens
        self.new_tokens += part.new_tokens
        if self.first_token_seconds is None:
            self.queue_seconds, self.first_token_seconds = part.queue_seconds, part.first_token_seconds
