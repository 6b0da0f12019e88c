import pytest

from foveal import run_batch


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def job(tiny_smolvlm, output):
    """Gives the iterator of a job that writes `output`."""

    def start(source, to=output, **options):
        return run_batch(source, to, **{"model": tiny_smolvlm, "served_model_name": "tiny"} | options)

    return start
