"""Fuzzers are seeded and quick. FUZZ_SCALE multiplies their cases, and FUZZ_SEED picks other ones."""

import os
import random

import pytest

from tests.gateway.conftest import decode, smol_folder, start_gateway, start_worker, tokenizer  # noqa: F401


@pytest.fixture
def rng(request):
    return random.Random(f"{os.environ.get('FUZZ_SEED', '0')} {request.node.name}")


@pytest.fixture
def cases():
    return lambda count: range(count * int(os.environ.get("FUZZ_SCALE", "1")))
