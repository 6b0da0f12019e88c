"""Keeps steps short while someone is watching a stream."""

STEP_SECONDS = 0.1  # for a step's encoding, and again for its prompt tokens
_FEWEST_TOKENS = 16


class Pacer:
    """Learns how many prompt tokens fit in a step: that depends on model, machine and context."""

    def __init__(self) -> None:
        self.prompt_tokens = 2 * _FEWEST_TOKENS

    def observe(self, prompt_tokens: int, seconds: float) -> None:
        """Of a step, without its encoding."""
        fitting = int(prompt_tokens * STEP_SECONDS / max(seconds, 1e-6))
        # A small, quick step is mostly overhead, and says little of a large one.
        if prompt_tokens >= _FEWEST_TOKENS and (seconds > STEP_SECONDS or fitting > self.prompt_tokens):
            self.prompt_tokens = max(_FEWEST_TOKENS, min(fitting, 4 * prompt_tokens, 2**20))
