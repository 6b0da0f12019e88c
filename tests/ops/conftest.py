import pytest
import torch

from foveal.ops.cpu_backend import CpuBackend, instruction_sets
from tests.support.devices import DEVICES, FromHost, cuda_backend
from tests.support.instruction_sets import BUILT_SETS


def _native(name):
    if name not in instruction_sets():
        pytest.skip(f"this processor lacks {name}")
    return CpuBackend(name)


@pytest.fixture(params=BUILT_SETS)
def backend(request):
    return _native(request.param)


@pytest.fixture(params=[*BUILT_SETS, *DEVICES])
def ops(request):
    """Every back end."""
    return _native(request.param) if request.param in BUILT_SETS else FromHost(cuda_backend(request.param))


@pytest.fixture(params=DEVICES)
def cuda_int8(request):
    return FromHost(cuda_backend(request.param, "int8"))


@pytest.fixture(params=[8, 4], ids="int{}".format)
def bits(request):
    return request.param


@pytest.fixture
def narrow(backend, bits):
    return CpuBackend(backend.name, f"int{bits}")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
