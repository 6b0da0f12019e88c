import pytest
import torch

from foveal.ops.cpu_backend import CpuBackend, instruction_sets
from tests.support.instruction_sets import BUILT_SETS


@pytest.fixture(params=BUILT_SETS)
def backend(request):
    if request.param not in instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    return CpuBackend(request.param)


@pytest.fixture(params=[8, 4], ids="int{}".format)
def bits(request):
    return request.param


@pytest.fixture
def narrow(backend, bits):
    return CpuBackend(backend.name, f"int{bits}")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
