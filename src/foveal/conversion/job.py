"""Converts documents, or what is left of them. Each has a journal of its own, with a row for each page."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from foveal.batch.journal import Journal
from foveal.batch.pdf_options import pages_and_password, with_pdf_options
from foveal.batch.rows import Row, number_of
from foveal.batch.state import State
from foveal.batch.workers import workers
from foveal.conversion import DEFAULT_MODEL, FORMATS, MAX_TOKENS
from foveal.conversion.inputs import Document, find_documents
from foveal.conversion.output import check_format, files_of, in_the_way, write_files
from foveal.documents.reader import PageReader, Reading
from foveal.engine.startup import media_access
from foveal.errors import FovealError, MediaError
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.entry import find_files, open_checkpoint
from foveal.media.errors import excerpt
from foveal.media.image import Image, open_image
from foveal.models.registry import family_of, gguf_layouts
from foveal.options import checks
from foveal.options.engine import EngineConfig
from foveal.parsers.markup import Markdown, document_format
from foveal.server.protocol.wire import Json
from foveal.tokenizer.tokenizer import Tokenizer
from foveal.utils.notices import logger
from foveal.utils.progress import progress
from foveal.worker.heads import HeadSet

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class ConvertedDocument:
    source: Path
    output: Path | None  # None if there is an error
    error: str | None = None
    incomplete_pages: dict[int, str] = field(default_factory=dict)  # why, by each page's number
    looped_pages: tuple[int, ...] = ()  # on which a loop was cut, whether or not the model then finished


def convert(
    inputs: _Path | Iterable[_Path],
    output_folder: _Path,
    *,
    to: str = "md",
    pages: str | None = None,
    password: str | None = None,
    model: _Path = DEFAULT_MODEL,
    prompt: str | None = None,
    max_tokens: int | None = None,
    data_parallel_size: int = 1,
    ray_address: str | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> list[ConvertedDocument]:
    """`foveal convert`, with the options of `LLM`. A document that fails raises no exception."""
    config = EngineConfig.from_options(model, options)
    pages, password = pages_and_password(with_pdf_options(options, pages=pages, password=password))
    replicas = checks.integer("data_parallel_size", data_parallel_size, 1)
    if to not in FORMATS:
        checks.refuse("to", " or ".join(FORMATS), to)
    paths = [
        Path(each).expanduser() for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    ]
    folder = Path(output_folder).expanduser()
    documents = find_documents(paths, folder, pages, password)
    found = find_files(config)
    checkpoint = open_checkpoint(config, gguf_layouts, found)
    reading = _reading(config, checkpoint, prompt, max_tokens)
    check_format(to, reading.markup, config.model)

    state = State.of(config, {"prompt": reading.prompt, "max_tokens": reading.max_tokens}, found=found)
    opener = partial(open_image, access=media_access(config, any_local_file=True))
    with ExitStack() as stack:
        job = stack.enter_context(closing(_Job(folder, to, reading.markup, state, opener)))
        total = sum(len(document.pages) for document in documents)
        bar = stack.enter_context(progress("page", shown=use_tqdm, total=total))
        rows = job.rows(documents, passed=bar.update)
        if first := next(rows, None):  # a job that is finished loads no model
            is_local = replicas == 1 and ray_address is None  # a replica opens the checkpoint where it runs
            start = partial(PageReader, reading, checkpoint if is_local else None)
            answer = stack.enter_context(workers(start, config.model, options, replicas, ray_address))
            for record in answer(chain([first], rows)):
                job.take(record)
                bar.update()
    results = [_on_disk(job.results[document.source]) for document in documents]
    _sum_up(results, folder)
    return results


def _reading(
    config: EngineConfig, checkpoint: Checkpoint, prompt: str | None, max_tokens: int | None
) -> Reading:
    family = family_of(checkpoint, HeadSet(config.heads or {}, checkpoint).architectures)
    markup = document_format(family.document_format, Tokenizer(checkpoint.vocabulary)) or Markdown()
    if prompt is not None and not checks.text("prompt", prompt).strip():
        checks.refuse("prompt", "some text", prompt)
    if max_tokens is None:
        max_tokens = (config.override_generation_config or {}).get("max_new_tokens") or MAX_TOKENS
    return Reading(markup, prompt or markup.prompt, checks.integer("max_tokens", max_tokens, 1))


class _Job:
    """Holds a document's journal open from its first row to its last, and then writes the document."""

    def __init__(
        self, folder: Path, to: str, markup: Markdown, state: State, opener: Callable[[object], Image]
    ) -> None:
        self.results: dict[Path, ConvertedDocument] = {}
        self._folder, self._to, self._markup, self._state, self._opener = folder, to, markup, state, opener
        self._journals: dict[Path, Journal] = {}
        self._unread = Counter[Path]()  # pages, for each document in progress
        self._out: dict[int | None, tuple[Document, int]] = {}  # the page that each row in progress is
        (folder / ".foveal").mkdir(parents=True, exist_ok=True)

    def rows(self, documents: Iterable[Document], passed: Callable[[int], object]) -> Iterator[Row]:
        """`passed` is told how many pages need no row."""
        numbers = count(1)
        for document in documents:
            try:
                pending = [] if document.error else self._begin(document)
            except (FovealError, OSError) as error:
                document.error, pending = str(error), []
            passed(len(document.pages) - len(pending))
            self._unread[document.source] = len(pending)
            if not pending:
                self._finish(document)
            for page in pending:
                self._out[number := next(numbers)] = document, page
                yield Row(number, f"{document.source.name}#page={page}", document.pages[page])

    def take(self, record: Json) -> None:
        document, page = self._out.pop(number_of(record))
        try:
            document.check_unchanged()
        except MediaError as error:
            document.error = str(error)
        if not document.error:
            self._journals[document.source].append({**record, "id": f"row-{page}"})
        self._unread[document.source] -= 1
        if not self._unread[document.source]:
            self._finish(document)

    def close(self) -> None:
        while self._journals:
            self._journals.popitem()[1].close()

    def _output(self, document: Document) -> Path:
        return self._folder / f"{document.name}.{self._to}"

    def _journal_path(self, document: Document, digest: str) -> Path:
        """A journal is named after all that its answers depend on."""
        parts = [str(document.name), digest, self._state.model_fingerprint, self._state.settings]
        key = json.dumps(parts, sort_keys=True)
        return self._folder / ".foveal" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.jsonl"

    def _begin(self, document: Document) -> list[int]:
        """The pages still to read."""
        digest = document.digest(partial(self._journal_path, document))
        state = replace(self._state, rows=document.count, input_digest=digest)
        self._journals[document.source] = journal = Journal(self._journal_path(document, digest))
        is_written = os.path.lexists(self._output(document))
        journal.begin(state, document.count, retry_failed=not is_written)
        pending = [page for page in document.pages if not journal.is_done(page)]
        if pending and is_written:
            raise in_the_way(self._output(document))
        return pending

    def _finish(self, document: Document) -> None:
        result = ConvertedDocument(document.source, None, document.error)
        try:
            if not document.error:
                result = self._write(document, self._journals[document.source])
        except Exception as error:  # docling-core may fail in any way on what a model wrote
            is_ours = isinstance(error, FovealError | OSError)
            result = replace(result, error=str(error) if is_ours else repr(error))
        if journal := self._journals.pop(document.source, None):
            journal.close()
        self.results[document.source] = result

    def _write(self, document: Document, journal: Journal) -> ConvertedDocument:
        by_page = {number_of(record): record for record in journal.records()}
        journal.confirm()
        records = {page: by_page[page] for page in document.pages}
        errors = {page: record["error"]["message"] for page, record in records.items() if record["error"]}
        if len(errors) == len(records):
            return ConvertedDocument(document.source, None, next(iter(errors.values())))
        replies = {page: record["response"]["body"] for page, record in records.items() if page not in errors}
        texts = {page: reply["text"] for page, reply in replies.items()}
        output = self._output(document)
        files, problems = files_of(
            output, texts, lambda page: self._opener(document.pages[page]), self._markup
        )
        document.check_unchanged()
        write_files(files)
        problems |= {page: reply["problem"] for page, reply in replies.items() if reply["problem"]}
        problems |= {page: f"it is left out: {error}" for page, error in errors.items()}
        looped = tuple(page for page, reply in replies.items() if reply["loops"])
        return ConvertedDocument(document.source, output, None, dict(sorted(problems.items())), looped)


def _on_disk(result: ConvertedDocument) -> ConvertedDocument:
    if result.output is None or result.output.exists():
        return result
    error = f"{result.output} was moved or removed while the command ran; run it again"
    return ConvertedDocument(result.source, None, error)


def _sum_up(results: list[ConvertedDocument], folder: Path) -> None:
    for result in results:
        name = excerpt(result.source, 300)
        if result.error:
            logger.error("%s is not converted: %s.", name, excerpt(result.error, 800).rstrip("."))
        for page in result.looped_pages:
            if page not in result.incomplete_pages:
                logger.info("%s, page %d: a loop was cut, and the model went on to the end.", name, page)
        for page, problem in result.incomplete_pages.items():
            logger.warning("%s, page %d: %s.", name, page, excerpt(problem, 800).rstrip("."))
    written = sum(result.output is not None for result in results)
    incomplete = sum(len(result.incomplete_pages) for result in results)
    remark = f" Pages to check: {incomplete:,}." if incomplete else ""
    logger.info("%s has %s of %s documents.%s", folder, f"{written:,}", f"{len(results):,}", remark)
