"""Runs a job, or what is left of it."""

import os
import sqlite3
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from foveal.batch.answerer import Answerer
from foveal.batch.embedding import Embedding
from foveal.batch.fingerprints import adapter_fingerprint
from foveal.batch.journal import Journal
from foveal.batch.media_files import MediaFiles
from foveal.batch.pdf_options import IMAGE_TOKENS, pages_and_password, with_image_limit, with_pdf_options
from foveal.batch.question import Question
from foveal.batch.request_file import RequestFile
from foveal.batch.rows import MAX_WARNINGS, RowSource
from foveal.batch.state import State
from foveal.batch.workers import workers
from foveal.cluster.placement import anchored
from foveal.engine.generation_config import given_sampling
from foveal.engine.startup import media_access
from foveal.errors import ConfigError
from foveal.media.errors import excerpt
from foveal.options import checks
from foveal.options.engine import EngineConfig
from foveal.server.protocol.wire import Json
from foveal.server.settings import ServerSettings
from foveal.utils.notices import logger
from foveal.utils.progress import progress


def run_batch(
    input_file: str | os.PathLike[str],
    output_file: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str],
    prompt: str | None = None,
    embed: bool = False,
    system: str | None = None,
    json_schema: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    sampling_params: Mapping[str, Any] | None = None,
    pages: str | None = None,
    password: str | None = None,
    retry_failed: bool = False,
    served_model_name: str | Sequence[str] = (),
    lora_modules: Mapping[str, str | os.PathLike[str]] | None = None,
    data_parallel_size: int = 1,
    ray_address: str | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> Generator[dict[str, Any], None, int]:
    """`foveal run-batch`, with the options of `LLM`. The job advances only while it is iterated.

    Yields each row that this run adds to `output_file`, once it is written. Closing it stops the job.
    Returns the number of rows in the file that have an error, those of earlier runs included,
    plus that of the folders that could not be listed.
    """
    options = with_pdf_options(options, pages=pages, password=password)
    config = EngineConfig.from_options(model, options)
    replicas = checks.integer("data_parallel_size", data_parallel_size, 1)
    sampling = given_sampling(sampling_params, max_tokens=max_tokens, temperature=temperature)
    if checks.boolean("embed", embed) and prompt is not None:
        raise ConfigError("embed cannot go with a prompt. Run two jobs, each with its own output.")
    question = _question(prompt, system, json_schema, sampling) or (Embedding() if embed else None)
    names = (served_model_name,) if isinstance(served_model_name, str) else tuple(served_model_name)
    adapters = _adapters(lora_modules, question)
    settings = ServerSettings(model_names=names or (config.model,), lora_modules=adapters)

    with ExitStack() as stack:
        given = Path(os.path.expanduser(input_file))  # noqa: PTH111 - Path raises for a name like ~draft.pdf
        media_root = media_access(config, any_local_file=False).local_root
        source: RowSource | None = (
            None if question else stack.enter_context(closing(RequestFile(given, media_root)))
        )
        journal = stack.enter_context(closing(Journal(Path(os.path.expanduser(output_file)))))  # noqa: PTH111
        if source is None:
            files = MediaFiles(given, *pages_and_password(options), journal.version)
            source = stack.enter_context(closing(files))
        if journal.version == 1 and not isinstance(question, Embedding):
            question, options = _with_first_defaults(question, options)
        source.survey()
        if not journal.earlier:
            journal.restrict(source.readers)
        own: Json = {f"lora_modules.{name}": adapter_fingerprint(path) for name, path in adapters.items()}
        own |= question.settings() if question else {}
        # A job that began without the limit goes on without it, so that its rows are answered alike.
        if prompt is not None and (not journal.earlier or "image_tokens" in journal.earlier.settings):
            own["image_tokens"], options = IMAGE_TOKENS, with_image_limit(options)
        state = State.of(config, own, source.count, source.digest)
        if isinstance(source, MediaFiles):
            _begin_with_files(journal, state, source, retry_failed)
        else:
            journal.begin(state, source.last_number, retry_failed)
            if media_root:
                _drop_outdated(journal, source)
        if journal.written < source.count:
            if journal.written:
                logger.info("Resuming after %s of %s rows.", f"{journal.written:,}", f"{source.count:,}")
            start = partial(Answerer, settings, question)
            answer = stack.enter_context(workers(start, config.model, options, replicas, ray_address))
            records = map(source.checked, answer(source.rows(journal.is_done)))
            yield from _write(records, journal, source, use_tqdm)
        journal.confirm()
        if journal.failed:
            logger.warning(
                "%s; see `error` in %s. --retry-failed runs them again.",
                f"{journal.failed:,} of {source.count:,} rows failed",
                output_file,
            )
        if source.unlisted:
            logger.warning("Folders that could not be listed, and have no rows: %s.", f"{source.unlisted:,}")
        elif not journal.failed:
            logger.info("%s has every row (%s).", output_file, f"{source.count:,}")
    return journal.failed + source.unlisted


def _begin_with_files(journal: Journal, state: State, files: MediaFiles, retry_failed: bool) -> None:
    """Without its list of files, a job resumes only if none has changed."""
    earlier, fates = journal.earlier, Counter[str]()
    if earlier and any(journal.earlier_list()):
        try:
            fates = files.follow(journal.earlier_list())
        except (ValueError, sqlite3.IntegrityError):
            raise journal.refusal(f"{journal.list_path.name} is damaged") from None
        if fates["unchanged"] < max(1, fates["changed"]):  # most likely another folder
            raise journal.refusal("most of the input's files differ from those that the job began with")
        state = replace(state, rows=earlier.rows, input_digest=earlier.input_digest)
    journal.begin(state, files.last_number, retry_failed)
    # In this order, so that the next run can repeat whatever a crash leaves undone.
    if fates["changed"] or fates["appended"]:
        journal.mark_revised()
    if files.list.has_suspects:
        _drop_outdated(journal, files)
    if not fates or fates["appended"] or files.list.has_suspects:
        journal.save_list(files.list.lines())


def _drop_outdated(journal: Journal, source: RowSource) -> None:
    if dropped := journal.drop(source.is_outdated):
        logger.info("Rows that run again, as their files have changed: %s.", f"{dropped:,}")


def _question(
    prompt: str | None, system: str | None, json_schema: Any, sampling: Mapping[str, Any]
) -> Question | None:
    details = {"system": system, "json_schema": json_schema, **sampling}
    if prompt is None and (given := [name for name, value in details.items() if value is not None]):
        raise ConfigError(f"{', '.join(given)} needs a prompt; in a file of requests, each line has its own.")
    return None if prompt is None else Question(prompt, system, json_schema, sampling)


def _with_first_defaults(
    question: Question | None, options: Mapping[str, Any]
) -> tuple[Question | None, dict[str, Any]]:
    """A job of version 1 goes on as it began, with 512 tokens and no special ones, whatever its model."""
    question = question and replace(question, sampling={"max_tokens": 512, **question.sampling})
    return question, {**options, "override_generation_config": {"skip_special_tokens": True}}


def _adapters(given: object, question: Question | Embedding | None) -> dict[str, str]:
    paths = {}
    for name, path in checks.mapping("lora_modules", given).items():
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        paths[checks.text("an adapter's name", name)] = anchored(checks.text(f"lora_modules.{name}", path))
    if question and len(paths) > 1:
        raise ConfigError(f"With a prompt or embed, lora_modules takes one adapter, not {len(paths)}.")
    return paths


def _write(records: Iterator[Json], journal: Journal, source: RowSource, use_tqdm: bool) -> Iterator[Json]:
    failed_before, cut_off, in_part = journal.failed, 0, 0
    postfix = {"errors": journal.failed}
    with progress("row", shown=use_tqdm, total=source.count, initial=journal.written, postfix=postfix) as bar:
        for record in records:
            journal.restrict(source.readers)
            journal.append(record)
            if record["error"] and journal.failed == failed_before + 1:  # it may be what all will say
                name = excerpt(record["custom_id"] or record["id"])
                logger.warning("First error, at %s: %s", name, excerpt(record["error"]["message"], 500))
            if doubts := _doubts(record):
                in_part += 1
                name = excerpt(record["custom_id"], 300)
                (logger.warning if in_part <= MAX_WARNINGS else logger.debug)("%s: %s.", name, doubts)
            choices = record["response"]["body"].get("choices", ())
            cut_off += any(choice["finish_reason"] == "length" for choice in choices)
            bar.set_postfix(errors=journal.failed, refresh=False)
            bar.update()
            yield record
    if cut_off:
        logger.warning("Answers cut off by max_tokens or the context's end: %s.", f"{cut_off:,}")
    if in_part:
        logger.warning("Rows whose media may be incomplete, and has `doubts`: %s.", f"{in_part:,}")


def _doubts(record: Json) -> str:
    reports = record["response"]["body"].get("media", ())
    return "; ".join(dict.fromkeys(doubt for report in reports for doubt in report["doubts"]))
