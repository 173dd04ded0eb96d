"""Triton decides on import whether it interprets or compiles, so each mode has a process of its own.

`interpreter(function, ...)` and `compiler(function, ...)` call a module-level function there.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import pytest

from tests.kernels.interpreting import speed_up


def _process(prepare=int, **environment):
    pytest.importorskip("triton", reason="Triton has no wheel for this platform")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with patch.dict(os.environ, environment, OMP_NUM_THREADS="1"):
            pool.submit(prepare).result()  # starts the process, which takes the environment with it
        yield lambda function, *arguments, **options: pool.submit(function, *arguments, **options).result()


@pytest.fixture(scope="session")
def interpreter():
    yield from _process(speed_up, TRITON_INTERPRET="1")


@pytest.fixture(scope="session")
def compiler():
    yield from _process(TRITON_INTERPRET="0")
