"""A file of OpenAI batch requests, one a line."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from foveal.batch.answerer import ROUTES
from foveal.batch.fingerprints import stamp_of, was_written
from foveal.batch.lines import Line, read_lines
from foveal.batch.named_files import has_changed, named_files
from foveal.batch.rows import Row, RowSource, number_of, spoilt
from foveal.errors import ConfigError, FovealError, RequestError
from foveal.media.formats import format_of_file
from foveal.options import checks
from foveal.options.unknown_fields import instead
from foveal.server.protocol.json_body import json_object
from foveal.server.protocol.requests import Fields, validated
from foveal.server.protocol.unsupported import sampling_options_outside
from foveal.server.protocol.wire import Json
from foveal.utils.files import Readers
from foveal.utils.notices import logger


class RequestLine(Fields):
    unsupported = sampling_options_outside("body") | instead("Send it in body.", "model")

    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: Json


class RequestFile(RowSource):
    def __init__(self, path: Path, media_root: Path | None = None) -> None:
        if path.is_dir() or (path.is_file() and format_of_file(path)):
            raise ConfigError(f"{path} is not a file of requests; to ask about media, give --prompt.")
        if not path.is_file():
            raise ConfigError(f"{path} is not a regular file. A glob pattern needs --prompt.")
        self._path, self._file = path, path.open("rb", buffering=0)  # held, so that it may move meanwhile
        self._stamp = stamp_of(self._file.fileno())
        self._media_root, self._running = media_root, dict[int | None, list[Json]]()  # files, by row
        super().__init__()
        self.readers.add(Readers.of(self._file.fileno()))

    def survey(self) -> None:
        # Text is kept as bytes, since JSON can spell strings that SQLite refuses.
        self._index.execute("CREATE TABLE lines (number INTEGER PRIMARY KEY, id BLOB UNIQUE, problem BLOB)")
        sha, problems = hashlib.sha256(), 0
        self.count = self.last_number = 0
        for line in self._lines():
            sha.update(_packed(f"{line.number} {line.text}\n"))
            custom_id, problem = self._examine(line)
            entry = line.number, None if custom_id is None else _packed(custom_id), _packed(problem)
            self._index.execute("INSERT INTO lines VALUES (?, ?, ?)", entry)
            self.count, self.last_number = self.count + 1, line.number
            if problem:
                problems += 1
                self._warn(problem)
        self._sum_up("lines are not requests")
        if problems == self.count:
            raise ConfigError(
                f"{self._path} has no request. Each is a JSON object on a line of its own, "
                "in no array, with custom_id, method, url and body."
            )
        self.digest = sha.hexdigest()

    def rows(self, is_done: Callable[[int], bool]) -> Iterator[Row]:
        entries = self._index.execute("SELECT id, problem FROM lines ORDER BY number")
        for line, (name, problem) in zip(self._lines(), entries, strict=True):
            if not is_done(line.number):
                content = RequestError(_unpacked(problem)) if problem else line.text.encode()
                if self._media_root and not problem:
                    self._running[line.number] = files = named_files(line.text, self._media_root)
                    self.readers.update(Readers.of(Path(file["path"])) for file in files)
                yield Row(line.number, None if name is None else _unpacked(name), content)

    def checked(self, record: Json) -> Json:
        files = self._running.pop(number_of(record), [])
        if any(was_written(f["stamp"], stamp_of(Path(f["path"]))) or has_changed(f) for f in files):
            record = spoilt(record)
        return {**record, "input_files": files} if files else record

    def is_outdated(self, record: Json) -> bool:
        return any(map(has_changed, record.get("input_files", ())))

    def close(self) -> None:
        self._file.close()
        super().close()

    def _lines(self) -> Iterator[Line]:
        self._file.seek(0)
        with open(self._file.fileno(), "rb", closefd=False) as file:
            for line in read_lines(file):
                self._check_unchanged()
                yield line
        self._check_unchanged()
        if (stamp := stamp_of(self._path)) and was_written(self._stamp, stamp):
            logger.warning("%s was replaced. This job answers the lines that it had before.", self._path)

    def _check_unchanged(self) -> None:
        if was_written(self._stamp, stamp_of(self._file.fileno())):
            raise ConfigError(f"{self._path} changed while the job was reading it.")

    def _examine(self, line: Line) -> tuple[str | None, str]:
        """A line's custom_id, unless an earlier one has it, and what is wrong with the line, if anything."""
        where, custom_id = f"Line {line.number}", None
        if line.problem:
            return None, f"{where} {line.problem}."
        try:
            given = json_object(line.text.encode(), where)
        except FovealError as error:
            return None, str(error).replace(": line 1 column ", ": column ")
        if isinstance(given.get("custom_id"), str):
            custom_id = given["custom_id"]
            query = "SELECT number FROM lines WHERE id = ?"
            if first := self._index.execute(query, [_packed(custom_id)]).fetchone():
                return None, f"{where} repeats the custom_id {custom_id!r:.200} of line {first[0]}."
        try:
            if (url := validated(RequestLine, given).url) not in ROUTES:
                checks.refuse("url", " or ".join(ROUTES), url)
        except RequestError as error:
            return custom_id, f"{where}: {error}"
        return custom_id, ""


def _packed(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _unpacked(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
