"""Progress where standard error is no terminal."""

import re

from foveal.utils import progress
from tests.support.engines import noise
from tests.support.processes import finished


def without_delay():
    progress.LINE_SECONDS = 1e-9


def test_long_work_writes_whole_lines_and_short_work_none(tiny_smolvlm, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for index in range(2):
        noise(seed=index).save(folder / f"{index}.png")

    def progress_lines(output, **options):
        flags = "-i", folder, "-o", tmp_path / output, "--prompt", "Hi", "-m", tiny_smolvlm, "--max-tokens", 2
        status, _, lines = finished("run-batch", *flags, **options)
        assert status == 0
        return [re.sub(r"\d+:\d+", "T", line) for line in lines if " rows after " in line]

    lines = progress_lines("long", first=without_delay)
    assert lines[:2] == [f"foveal: {n} of 2 rows after T, about T left, errors=0" for n in (1, 2)]
    assert progress_lines("short") == []
