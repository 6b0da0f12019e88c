"""Keeps a bounded number of rows in progress, so that memory does not depend on the input's length."""

from collections.abc import Callable, Iterator

from foveal.batch.rows import Row, number_of
from foveal.server.protocol.wire import Json

_MAX_BYTES = 256 * 2**20  # of lines, which may have their media inline


def through_window(
    rows: Iterator[Row], size: int, submit: Callable[[Row], object], take: Callable[[], Json]
) -> Iterator[Json]:
    """`take` waits for the record of any row that was submitted."""
    sizes: dict[int | None, int] = {}
    while True:
        while len(sizes) < size and sum(sizes.values()) < _MAX_BYTES and (row := next(rows, None)):
            sizes[row.number] = row.size
            submit(row)
        if not sizes:
            return
        record = take()
        del sizes[number_of(record)]
        yield record
