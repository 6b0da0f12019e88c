"""The real command, in processes that are forked from one that has done the imports."""

import multiprocessing
import random
import time
from contextlib import contextmanager

import pytest

from tests.server.client import image, picture, question
from tests.support.batch import answers, command, lines_in, request
from tests.support.server import wait_until

ROWS = 120


@pytest.fixture
def source(tmp_path):
    bodies = (
        question(image(picture(index, 32, 32)), "What?", max_tokens=1 + index % 7) for index in range(ROWS)
    )
    (source := tmp_path / "in.jsonl").write_text("\n".join(request(f"r{i}", b) for i, b in enumerate(bodies)))
    return source


@pytest.fixture
def expected(job, source, tmp_path):
    list(job(source, tmp_path / "whole.jsonl"))
    return answers(tmp_path / "whole.jsonl")


@pytest.fixture
def started(source, output, tiny_smolvlm):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["foveal.batch.job", "foveal.cli.main", "tests.support.batch"])

    @contextmanager
    def start(*flags, max_file_bytes=None):
        arguments = ["run-batch", "-i", source, "-o", output, "-m", tiny_smolvlm, "--max-num-seqs", 2, *flags]
        process = context.Process(target=command, args=(arguments, max_file_bytes))
        process.start()
        try:
            yield process
        finally:
            process.kill()
            process.join()

    return start


@pytest.mark.parametrize("seed", [0, 1])
def test_every_row_appears_once_after_kills_at_random_moments(started, output, expected, seed):
    dice, counts = random.Random(seed), []
    for _ in range(8):
        # A kill that waits for no row falls into the start-up: locking, recovery and loading.
        target = lines_in(output) + dice.choice([0, 0, 1, 5, 15])
        with started(*dice.choice([[], ["--retry-failed"]])) as process:
            wait_until(lambda: lines_in(output) >= target or not process.is_alive())  # noqa: B023
            time.sleep(dice.uniform(0, 0.03))
        counts.append(lines_in(output))
    assert counts == sorted(counts)
    assert any(0 < count < ROWS for count in counts)
    with started() as process:
        process.join()
        assert process.exitcode == 0
    assert answers(output) == expected


def test_a_full_disk_stops_the_job_and_the_same_command_resumes(started, output, expected):
    with started(max_file_bytes=20_000) as process:
        process.join()
        assert (process.exitcode, output.stat().st_size) == (1, 20_000)
    with started() as process:
        process.join()
        assert process.exitcode == 0
    assert answers(output) == expected
