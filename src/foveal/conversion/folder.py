"""The output folder's part in a job. Each document has a journal there, with a row for each page."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from foveal.batch.journal import Journal, JournalBusyError
from foveal.batch.rows import Row, number_of
from foveal.conversion.inputs import Document, folded
from foveal.conversion.output import Output, OutputOptions
from foveal.conversion.results import Outcome, PageResult, gone
from foveal.conversion.worker import LEFT_OUT, is_of_first_release, notes_of, page_of
from foveal.documents.page import ReadPage
from foveal.errors import ConfigError, FovealError, MediaError
from foveal.parsers.markup import Markdown
from foveal.server.protocol.wire import Json

_NAMED_EARLIER = "an earlier run named it, and its journal no longer says why"


@dataclass(eq=False)
class _Task:
    document: Document
    output: Output
    digest: str
    journal_path: Path
    journal: Journal | None = None
    """It is open, and so locked, from the document's first row to its last."""
    pages_left: int = 0


class Folder:
    def __init__(self, options: OutputOptions, markup: Markdown, tell: Callable[[Outcome], None]) -> None:
        """`tell` hears of each document once, when it is written or has failed."""
        self._options, self._markup, self._tell = options, markup, tell
        self.pages_left = 0
        self._waiting: list[_Task] = []
        self._open: set[_Task] = set()
        self._numbers = count(1)
        self._out: dict[int | None, tuple[_Task, int]] = {}  # the page that each row in progress is
        (options.folder / ".foveal").mkdir(parents=True, exist_ok=True)

    @property
    def waiting(self) -> list[Document]:
        """Those that have yet to be begun. After `rows`, they are those that another run holds."""
        return [task.document for task in self._waiting]

    def survey(self, documents: Sequence[Document]) -> None:
        """Finishes the documents that need no model, and counts the pages that the others lack."""
        tasks = self._named([document for document in documents if not document.error])
        for document in documents:
            if document.error:
                self._tell(Outcome(document))
                continue
            task = tasks[document.source]
            self._set_left(task, len(document.pages))
            if task.output.exists() or task.journal_path.exists():
                self._begin(task, keeps_open=False)
            else:
                self._waiting.append(task)

    def rows(self) -> Iterator[Row]:
        tasks, self._waiting = self._waiting, []
        for task in tasks:
            document = task.document
            for page in self._begin(task, keeps_open=True):
                number = next(self._numbers)
                self._out[number] = task, page
                yield Row(number, f"{document.source.name}#page={page}", document.pages[page])

    def take(self, record: Json) -> None:
        task, page = self._out.pop(number_of(record))
        try:
            task.document.check_unchanged()
        except MediaError as error:
            task.document.error = str(error)
        if task.journal and not task.document.error:
            task.journal.append({**record, "id": f"row-{page}"})
        self._set_left(task, task.pages_left - 1)
        if not task.pages_left:
            self._finish(task)

    def close(self) -> None:
        for task in list(self._open):
            self._release(task)

    def _named(self, documents: Sequence[Document]) -> dict[Path, _Task]:
        """A document keeps the name under which it was begun, whichever files have come or gone since."""
        tasks: dict[Path, _Task] = {}
        owners: dict[str, Document] = {}
        for is_new, choice in (False, 0), (False, 1), (True, 0):
            for document in documents:
                name = document.names[choice]
                if document.error or document.source in tasks:
                    continue
                if owner := owners.get(folded(name)):
                    if is_new:
                        advice = "convert it to another folder"
                        document.error = f"its output would replace that of {owner.source}; {advice}"
                    continue
                with _failing_alone(document):
                    task = self._task(document, name)
                    if is_new or task.journal_path.exists() or task.output.pages_to_check() is not None:
                        tasks[document.source], owners[folded(name)] = task, document
        return tasks

    def _task(self, document: Document, name: Path) -> _Task:
        digest = document.digest(partial(self._journal_path, name))
        return _Task(
            document, Output(document, name, self._options), digest, self._journal_path(name, digest)
        )

    def _journal_path(self, name: Path, digest: str) -> Path:
        """A journal is named after all that its answers depend on."""
        state = self._options.state
        key = json.dumps([str(name), digest, state.model_fingerprint, state.settings], sort_keys=True)
        return self._options.folder / ".foveal" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.jsonl"

    def _begin(self, task: _Task, *, keeps_open: bool) -> list[int]:
        """The pages to read now. A document that lacks none is finished."""
        pending: list[int] = []
        with _failing_alone(task.document):
            try:
                pending = self._pending(task)
            except JournalBusyError:
                self._waiting.append(task)
                return []
        self._set_left(task, len(pending))
        if not pending:
            self._finish(task)
        elif not keeps_open:
            self._release(task)
            self._waiting.append(task)
        return pending

    def _pending(self, task: _Task) -> list[int]:
        document = task.document
        document.check_unchanged()
        if task.output.exists() and not task.journal_path.exists():
            return []
        task.journal = journal = Journal(task.journal_path)
        self._open.add(task)
        journal.restrict(document.readers)
        state = replace(self._options.state, rows=document.count, input_digest=task.digest)
        is_written = task.output.exists()
        journal.begin(state, document.count, retry_failed=not is_written)
        return [] if is_written else [page for page in document.pages if not journal.is_done(page)]

    def _finish(self, task: _Task) -> None:
        outcome = Outcome(task.document)
        if not task.document.error:
            with _failing_alone(task.document):
                outcome = Outcome(task.document, task.output.path, self._written(task))
        self._release(task)
        self._tell(outcome)

    def _written(self, task: _Task) -> list[PageResult]:
        """Writes the document, unless an earlier run has."""
        chosen, output = task.document.pages, task.output
        pages: dict[int, ReadPage] = {}
        notes: dict[int, list[str]] = {}
        are_of_first_release = set()
        for record in task.journal.records() if task.journal else ():
            if (number := number_of(record) or 0) in chosen:
                pages[number], notes[number] = page_of(record, self._markup), notes_of(record)
                if not record["error"]:
                    are_of_first_release.add(is_of_first_release(record))
        if task.journal:
            task.journal.confirm()
        in_order = [pages[number] for number in chosen if number in pages]
        is_read = len(pages) == len(chosen)
        results = {number: PageResult(number) for number in chosen}
        results |= {number: PageResult.of(page, notes[number]) for number, page in pages.items()}
        if not output.exists():
            if not is_read:
                raise ConfigError(gone(output.path))
            if all(page.source == "failed" for page in in_order):
                raise MediaError(in_order[0].problems[0].removeprefix(LEFT_OUT))
            output.write(in_order)
        elif (to_check := output.pages_to_check()) is not None:
            output.restore_pictures(in_order)
            for number in to_check:
                results[number].problems = results[number].problems or [_NAMED_EARLIER]
        elif not (is_read and are_of_first_release == {True} and output.holds(in_order)):
            raise output.in_the_way()
        return list(results.values())

    def _set_left(self, task: _Task, pages: int) -> None:
        self.pages_left += pages - task.pages_left
        task.pages_left = pages

    def _release(self, task: _Task) -> None:
        journal, task.journal = task.journal, None
        self._open.discard(task)
        if journal:
            journal.close()


@contextmanager
def _failing_alone(document: Document) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A writer's library may fail in any way on what a model wrote.
        document.error = str(error) if isinstance(error, FovealError | OSError) else repr(error)
