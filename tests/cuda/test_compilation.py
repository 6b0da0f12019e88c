import json
import os
import re
import subprocess
import sys
from pathlib import Path

from foveal.ops import cuda
from tests.support.devices import interpreted

pytestmark = interpreted

_LEAST_SHARED_MEMORY = 99 * 1024  # of a block on sm_86 and sm_89, which run the same code as sm_80


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    printed = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_kernels.py")],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    kernels = [json.loads(line) for line in printed.splitlines()]
    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = {name for name in re.findall(r"@triton.jit.*\ndef (\w+)", sources) if f" {name}[" in sources}
    assert {(each["name"], each["arch"]) for each in kernels} == {
        (name, arch) for name in launched for arch in (80, 90)
    }
    for each in kernels:
        assert each["bytes"] > 0
        assert each["shared"] <= _LEAST_SHARED_MEMORY
        assert each["tensor_cores"] == (each["name"] in ("_attend", "_attend_within", "_matmul"))
    assert {each["types"]["size"] for each in kernels if each["name"] == "_finish"} == {"i64"}
