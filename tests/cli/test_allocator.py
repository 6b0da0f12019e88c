import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")

# Mappings, and so the heaps of other threads, lie above the main heap's end.
PROGRAM = """
import ctypes, sys, threading
from foveal.cli.allocator import tune_allocator

tune_allocator(sys.argv[1])
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p

def place(size):
    block = libc.malloc(size)
    print("heap" if block < libc.sbrk(0) else "elsewhere")
    libc.free(ctypes.c_void_p(block))

thread = threading.Thread(target=place, args=(10_000,))
thread.start()
thread.join()
place(7 << 20)
place(7 << 20)
"""


@pytest.mark.parametrize(
    ("dtype", "given", "of_a_thread", "second_large"),
    [
        ("auto", {}, "heap", "elsewhere"),
        ("float32", {}, "heap", "heap"),
        ("auto", {"MALLOC_ARENA_MAX": "4"}, "elsewhere", "elsewhere"),
    ],
)
def test_where_blocks_come_from(dtype, given, of_a_thread, second_large):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, "-c", PROGRAM, dtype]
    printed = subprocess.check_output(command, env=environment | given, text=True)
    assert printed.split() == [of_a_thread, "elsewhere", second_large]
