"""The local files that a request's line names. Its row records them, and runs again if one changes."""

import json
from collections.abc import Iterator
from pathlib import Path

from foveal.batch.fingerprints import differs_from, row_fingerprint, stamp_of, was_written
from foveal.media.sources import path_within
from foveal.server.protocol.wire import Json

_SOURCE_FIELDS = ("url", "image", "video", "file_data")


def named_files(line: str, root: Path) -> list[Json]:
    """As they are now. Only those under `root` count, since a line may be anyone's."""
    paths = dict.fromkeys(
        filter(None, (path_within(each, root) for each in _sources(json.loads(line)["body"])))
    )
    return [{"path": str(p), "stamp": stamp_of(p), "fingerprint": row_fingerprint(p)} for p in paths]


def has_changed(file: Json) -> bool:
    path = Path(file["path"])
    if (stamp := stamp_of(path)) == file["stamp"]:
        return False
    return differs_from(file["fingerprint"], path, is_written_since=was_written(file["stamp"], stamp))


def _sources(body: Json) -> Iterator[str]:
    waiting: list[tuple[str, object]] = [("", body)]
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [(name, entry) for entry in value]
        elif isinstance(value, str) and name.endswith(_SOURCE_FIELDS):
            yield value
