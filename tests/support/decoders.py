"""Runs the video decoder where a test can patch it, or makes a decoder crash in its child process."""

import importlib
import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

FATAL = b"a decoder crashes on a file that ends so"


@contextmanager
def in_this_process():
    def call(function, *arguments, **_):
        return function(*arguments)

    with mock.patch.multiple("foveal.media.video.file", call_in_child=call, stream_from_child=call):
        yield


def crashing(name):
    """Patches a function that is given a blob. Were it called in this process, the tests would end."""
    return mock.patch(name, partial(_crash_or_call, name))


def _crash_or_call(name, blob, *arguments):
    if FATAL in blob.read():
        os.abort()
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(module), function)(blob, *arguments)
