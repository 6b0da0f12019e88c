"""Converts documents, or what is left of them."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Literal

from foveal.batch.pdf_options import pages_and_password, with_pdf_options
from foveal.batch.rows import Row
from foveal.batch.state import State
from foveal.batch.workers import workers
from foveal.conversion import DEFAULT_MODEL, FORMATS, HEADERS, TEXT_SOURCES
from foveal.conversion.folder import Folder
from foveal.conversion.inputs import find_documents
from foveal.conversion.output import OutputOptions
from foveal.conversion.results import ConvertedDocument, Outcome, Report, sum_up
from foveal.conversion.worker import PageWorker
from foveal.documents import MAX_TOKENS
from foveal.documents.document import Format, check_format
from foveal.documents.margins import Headers
from foveal.documents.page_reader import Reading
from foveal.engine.generation_config import command_defaults
from foveal.engine.startup import media_access
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.entry import find_files, open_checkpoint
from foveal.media.errors import excerpt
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
_RETRY_SECONDS = 0.5  # for a document that another run holds


def convert(
    inputs: _Path | Iterable[_Path],
    output_folder: _Path,
    *,
    to: Format = "md",
    pages: str | None = None,
    password: str | None = None,
    text_source: Literal["auto", "model"] = "auto",
    headers: Headers = "auto",
    report: _Path | None = None,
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
    _check_choice("to", to, FORMATS)
    _check_choice("text_source", text_source, TEXT_SOURCES)
    _check_choice("headers", headers, HEADERS)
    if not isinstance(report, str | os.PathLike | None):
        checks.refuse("report", "a path", report)
    check_format(to)
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    path = _expanded(output_folder)
    documents = find_documents([_expanded(each) for each in given], path, pages, password)
    found = find_files(config)
    checkpoint = open_checkpoint(config, gguf_layouts, found)
    reading = _reading(config, checkpoint, prompt, max_tokens, text_source)
    # The default source is left out, as it is in the journals of the first release.
    settings = {"prompt": reading.prompt, "max_tokens": reading.max_tokens}
    settings |= {} if text_source == "auto" else {"text_source": text_source}
    state = State.of(config, settings, found=found)
    output = OutputOptions(path, to, headers, state, media_access(config, any_local_file=True))

    outcomes: dict[Path, Outcome] = {}
    with ExitStack() as stack:
        lines = None if report is None else stack.enter_context(closing(Report(_expanded(report), documents)))

        def tell(outcome: Outcome) -> None:
            outcomes[outcome.document.source] = outcome
            if lines:
                lines.add(outcome)

        folder = stack.enter_context(closing(Folder(output, reading.markup, tell)))
        folder.survey(documents)
        if folder.waiting:  # A job that is finished loads no model.
            total = sum(len(document.pages) for document in documents if not document.error)
            if done := total - folder.pages_left:
                logger.info("Resuming after %s of %s pages.", f"{done:,}", f"{total:,}")
            is_local = replicas == 1 and ray_address is None  # A replica opens the checkpoint where it runs.
            start = partial(PageWorker, reading, checkpoint if is_local else None)
            answer = stack.enter_context(workers(start, config.model, options, replicas, ray_address))
            _read(folder, answer, done, use_tqdm)
    return sum_up([outcomes[document.source] for document in documents], path)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        checks.refuse(name, " or ".join(choices), value)


def _expanded(path: _Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path raises for a name like ~draft.pdf


def _reading(
    config: EngineConfig,
    checkpoint: Checkpoint,
    prompt: str | None,
    max_tokens: int | None,
    text_source: Literal["auto", "model"],
) -> Reading:
    family = family_of(checkpoint, HeadSet(config.heads or {}, checkpoint).architectures, config.model_impl)
    tokenizer = Tokenizer(checkpoint.vocabulary)
    markup = document_format(family.document_format, tokenizer) or Markdown()
    if prompt is not None and not checks.text("prompt", prompt).strip():
        checks.refuse("prompt", "some text", prompt)
    if max_tokens is None:
        max_tokens = (config.override_generation_config or {}).get("max_new_tokens") or MAX_TOKENS
    max_tokens = checks.integer("max_tokens", max_tokens, 1)
    sampling = command_defaults(config.override_generation_config, tokenizer.id_of)
    return Reading(markup, prompt or markup.prompt, max_tokens, text_source, sampling)


def _read(folder: Folder, answer: Callable[[Iterator[Row]], Iterator[Json]], done: int, shown: bool) -> None:
    """It waits for another run only while it holds no journal, so two never wait for each other."""
    awaited = None
    # The time left is worked out only from pages that this run reads.
    with progress("page", shown=shown, total=done + folder.pages_left, initial=done, smoothing=0) as bar:
        while True:
            for record in answer(folder.rows()):
                folder.take(record)
                bar.total = bar.n + 1 + folder.pages_left
                bar.update()
            if not (waiting := folder.waiting):
                return
            if waiting[0] is not awaited:
                awaited = waiting[0]
                logger.info("Waiting for another run, which is converting %s.", excerpt(awaited.source, 300))
            time.sleep(_RETRY_SECONDS)
