"""The GPU check, run at its tiny scale so that its code is known to work before it meets a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.scales import SCALES


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | environment
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


def test_every_part_runs_offline_without_a_gpu(tmp_path):
    pytest.importorskip("triton", reason="Triton has no wheel for this platform")
    result = gpu_check("--scale", "tiny", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 0, result.stdout + result.stderr
    for line in (
        "the timings mean nothing",
        "ok     graphs that share memory",
        "attention, a chunk of 32",
        "experts, 3 rows",
        "int4 product, 3 rows",
        "fp4 experts, 3 rows",
        "FP8 attention, 2 single rows at 32 tokens",
        "ok     the indexer at DeepSeek's shape",
        "sparse attention, 1 rows at 64 tokens",
        "a mask and 0 edits each, 2 rows",
        "logprobs with 20 alternatives, 2 rows",
        "of a plain download",
        "not measured: tensor parallelism and data-parallel attention",
        "ok     an answer after a handover matches transformers",
        "ok     of 33 tokens, the 2 pages that decode can see crossed",
        "ok     of 33 tokens, the 3 pages that decode can see crossed",  # with a window in one layer of two
    ):
        assert line in result.stdout


def test_a_real_scale_without_a_gpu_is_refused():
    result = gpu_check()
    assert result.returncode == 2
    assert "finds no GPU" in result.stderr


def test_a_failed_check_is_named_and_the_rest_still_run(capsys):
    bench = Bench(SCALES["tiny"])
    with bench.checking("first"):
        raise AssertionError("they differ")
    with bench.checking("second"):
        pass
    assert bench.conclude() == 1
    report = capsys.readouterr().out
    assert all(text in report for text in ("they differ", "ok     second", "FAILED: first"))
