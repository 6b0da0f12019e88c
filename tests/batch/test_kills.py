"""The real command, in processes of its own."""

import random
import time
from functools import partial

import pytest

from tests.server.client import image, picture, question
from tests.support.batch import answers, lines_in, request
from tests.support.processes import limit_file_size, started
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
def start(source, output, tiny_smolvlm):
    return partial(started, "run-batch", "-i", source, "-o", output, "-m", tiny_smolvlm, "--max-num-seqs", 2)


@pytest.mark.parametrize("seed", [0, 1])
def test_every_row_appears_once_after_kills_at_random_moments(start, output, expected, seed):
    dice, counts = random.Random(seed), []
    for _ in range(8):
        # A kill that waits for no row falls into the start-up: locking, recovery and loading.
        target = lines_in(output) + dice.choice([0, 0, 1, 5, 15])
        with start(*dice.choice([[], ["--retry-failed"]])) as job:
            wait_until(lambda: lines_in(output) >= target or not job.process.is_alive())  # noqa: B023
            time.sleep(dice.uniform(0, 0.03))
        counts.append(lines_in(output))
    assert counts == sorted(counts)
    assert any(0 < count < ROWS for count in counts)
    with start() as job:
        assert job.wait() == 0
    assert answers(output) == expected


def test_a_full_disk_stops_the_job_and_the_same_command_resumes(start, output, expected):
    with start(first=partial(limit_file_size, 20_000)) as job:
        assert (job.wait(), output.stat().st_size) == (1, 20_000)
    with start() as job:
        assert job.wait() == 0
    assert answers(output) == expected
