"""Decodes the images of a blocking caller's next few requests side by side.

The tower takes every core, so a thread that decoded beside it would hold up the whole team. Decoding several
images at once between its steps keeps the cores as busy.
"""

from collections import deque
from itertools import islice, takewhile

from foveal.engine.engine import Engine
from foveal.engine.request import Request
from foveal.errors import FovealError
from foveal.utils.threads import in_threads, thread_count


def preprocess_next(engine: Engine, pending: deque[Request]) -> deque[Request]:
    """Takes at least one request from `pending`. One that fails has its `error`."""

    def preprocess(request: Request) -> None:
        try:
            engine.preprocess(request)
        except FovealError as error:
            request.error = error

    count = len(list(takewhile(_has_one_image, islice(pending, thread_count()))))
    taken = deque(pending.popleft() for _ in range(max(1, count)))
    if count > 1:
        in_threads(preprocess, taken)
    else:
        preprocess(taken[0])
    return taken


def _has_one_image(request: Request) -> bool:
    """More media may take long, and Ctrl-C cannot stop another thread."""
    return [entry.item.modality for entry in request.planned.layout.items] == ["image"]
