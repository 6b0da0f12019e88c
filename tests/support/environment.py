"""A pytest plug-in, as these must be set before any conftest imports torch."""

import os

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    options = early_config.known_args_namespace
    if options.markexpr != "gpu":  # all other tests are about the CPU, on any machine
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    if getattr(options, "numprocesses", None):  # threads that spin would take the other workers' cores
        os.environ["OMP_NUM_THREADS"] = "1"
