"""One local Ray for all tests, since starting one is slow. tests/conftest.py offers the fixture."""

import pytest

from foveal.distributed.ray_cluster import connected


@pytest.fixture(scope="session")
def local_ray():
    """Its address, for `--ray-address`. In this process, `connected` uses it without being told."""
    with connected("local"):
        import ray

        yield ray.get_runtime_context().gcs_address
