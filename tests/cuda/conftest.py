from functools import cache, partial

import pytest

from foveal import LLM
from tests.support.checkpoints import save_idefics3
from tests.support.devices import DEVICES, use_triton
from tests.support.minicpmv import save_minicpmv
from tests.support.qwen import save_qwen_vl

_SAVERS = {
    "idefics3": save_idefics3,
    "qwen2-vl": partial(save_qwen_vl, generation="2"),
    "qwen2.5-vl": partial(save_qwen_vl, generation="2.5"),
    "qwen3-vl": partial(save_qwen_vl, generation="3"),
    "minicpmv": save_minicpmv,
}


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=_SAVERS)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(family):
        _SAVERS[family](folder := tmp_path_factory.mktemp("model"))
        return folder

    return folder_of


@pytest.fixture
def cuda_llm(device, monkeypatch):
    def cuda_llm(folder, **options):
        with monkeypatch.context() as patch:
            use_triton(patch)
            sizes = {"kv_cache_memory_bytes": 1 << 22, "max_model_len": 1024, "mm_processor_cache_gb": 0.01}
            return LLM(folder, **sizes | options)

    return cuda_llm
