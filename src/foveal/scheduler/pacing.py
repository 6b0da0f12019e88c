"""Keeps steps short while someone is watching a stream."""

STEP_SECONDS = 0.1  # for a step's encoding, and again for its prompt tokens
# Without a stream, encoding goes on this many times as long, and pauses only to let in aborts and requests.
UNWATCHED_STEPS = 10
_FEWEST_TOKENS = 16


class Pacer:
    """Learns how many prompt tokens fit in a step: that depends on model, machine and context."""

    def __init__(self) -> None:
        self.prompt_tokens = 2 * _FEWEST_TOKENS

    def observe(self, tokens: int, seconds: float) -> None:
        """Of a step with a prompt in it, without its encoding. Decoded tokens take time, so they count."""
        fitting = int(tokens * STEP_SECONDS / max(seconds, 1e-6))
        # A small, quick step is mostly overhead, and says little of a large one.
        if tokens >= _FEWEST_TOKENS and (seconds > STEP_SECONDS or fitting > self.prompt_tokens):
            self.prompt_tokens = max(_FEWEST_TOKENS, min(fitting, 4 * tokens, 2**20))
