"""Runs a job, or what is left of it."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from tqdm.auto import tqdm

from foveal import checks
from foveal.batch.answerer import Answerer, Setup
from foveal.batch.journal import Journal
from foveal.batch.media_files import MediaFiles
from foveal.batch.question import Question
from foveal.batch.request_file import RequestFile
from foveal.batch.rows import Row, number_of
from foveal.batch.state import State
from foveal.cluster.placement import anchored, anchored_options, replica_resources
from foveal.config import EngineConfig
from foveal.distributed.ray_cluster import connected
from foveal.engine.memory_budget import MAX_DECODED_AHEAD
from foveal.errors import ConfigError
from foveal.media.errors import excerpt
from foveal.notices import logger
from foveal.server.protocol.wire import Json
from foveal.server.settings import ServerSettings

_Records = Generator[Json, None, None]
_MAX_BYTES = 256 * 2**20  # of the lines in progress, which may have their media inline


def run_batch(
    input_file: str | os.PathLike[str],
    output_file: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str],
    prompt: str | None = None,
    system: str | None = None,
    json_schema: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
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
    Returns the number of rows in the file that have an error, those of earlier runs included.
    """
    config = EngineConfig.from_options(model, options)
    replicas = checks.integer("data_parallel_size", data_parallel_size, 1)
    question = _question(
        prompt, system=system, json_schema=json_schema, max_tokens=max_tokens, temperature=temperature
    )
    names = (served_model_name,) if isinstance(served_model_name, str) else tuple(served_model_name)
    adapters = _adapters(lora_modules, question)
    settings = ServerSettings(model_names=names or (config.model,), lora_modules=adapters)
    setup = Setup(config.model, options, settings, question)
    rows_per_engine = config.max_num_seqs + MAX_DECODED_AHEAD

    with ExitStack() as stack:
        kind = MediaFiles if question else RequestFile
        source = stack.enter_context(closing(kind(Path(input_file).expanduser())))
        journal = stack.enter_context(closing(Journal(Path(output_file).expanduser())))
        source.survey()
        journal.begin(State.of(config, question, adapters, source), source.last_number, retry_failed)
        if journal.written < source.count:
            if journal.written:
                logger.info("Resuming after %s of %s rows.", f"{journal.written:,}", f"{source.count:,}")
            rows = source.rows(journal.is_done)
            if replicas == 1 and ray_address is None:
                answerer = stack.enter_context(closing(Answerer(setup)))
                records = _answer_here(answerer, rows, rows_per_engine)
            else:
                records = _answer_on_ray(setup, rows, rows_per_engine, replicas, ray_address)
            yield from _write(stack.enter_context(closing(records)), journal, source.count, use_tqdm)
        if journal.failed:
            logger.warning(
                "%s; see `error` in %s. --retry-failed runs them again.",
                f"{journal.failed:,} of {source.count:,} rows failed",
                output_file,
            )
        else:
            logger.info("%s has every row (%s).", output_file, f"{source.count:,}")
    return journal.failed


def _question(prompt: str | None, **details: Any) -> Question | None:
    given = {name: value for name, value in details.items() if value is not None}
    if prompt is None and given:
        raise ConfigError(f"{', '.join(given)} needs a prompt; in a file of requests, each line has its own.")
    return None if prompt is None else Question(prompt, **given)


def _adapters(given: object, question: Question | None) -> dict[str, str]:
    paths = {}
    for name, path in checks.mapping("lora_modules", given).items():
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        paths[checks.text("an adapter's name", name)] = anchored(checks.text(f"lora_modules.{name}", path))
    if question and len(paths) > 1:
        raise ConfigError(f"With a prompt, lora_modules takes one adapter for all rows, not {len(paths)}.")
    return paths


def _answer_here(answerer: Answerer, rows: Iterator[Row], window: int) -> _Records:
    finished: SimpleQueue[Future[Json]] = SimpleQueue()
    yield from _through_window(
        rows,
        window,
        submit=lambda row: answerer.submit(row).add_done_callback(finished.put),
        take=lambda: finished.get().result(),
    )


def _answer_on_ray(
    setup: Setup, rows: Iterator[Row], rows_per_replica: int, replicas: int, address: str | None
) -> _Records:
    with connected(address):
        from foveal.cluster.spread import Spread

        resources = replica_resources(replicas, EngineConfig.from_options(setup.model, setup.options))
        setup = replace(setup, model=anchored(setup.model), options=anchored_options(setup.options))
        with closing(Spread(partial(Answerer, setup), replicas, rows_per_replica, resources)) as spread:
            yield from _through_window(rows, replicas * rows_per_replica, spread.submit, spread.take)


def _through_window(
    rows: Iterator[Row], size: int, submit: Callable[[Row], object], take: Callable[[], Json]
) -> Iterator[Json]:
    """Bounds the rows in progress, whatever the input's length. `take` waits for any row's record."""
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


def _write(records: _Records, journal: Journal, total: int, use_tqdm: bool) -> _Records:
    failed_before, cut_off = journal.failed, 0
    hidden = None if use_tqdm else True  # None: unless stderr is a terminal
    postfix = {"errors": journal.failed}
    with tqdm(total=total, initial=journal.written, unit="row", postfix=postfix, disable=hidden) as bar:
        for record in records:
            journal.append(record)
            if record["error"] and journal.failed == failed_before + 1:  # it may be what all will say
                name = excerpt(record["custom_id"] or record["id"])
                logger.warning("First error, at %s: %s", name, excerpt(record["error"]["message"], 500))
            choices = record["response"]["body"].get("choices", ())
            cut_off += any(choice["finish_reason"] == "length" for choice in choices)
            bar.set_postfix(errors=journal.failed, refresh=False)
            bar.update()
            yield record
    if cut_off:
        logger.warning("Answers cut off by max_tokens or the context's end: %s.", f"{cut_off:,}")
