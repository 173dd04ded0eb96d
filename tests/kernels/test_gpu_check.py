"""The GPU check, run at its tiny scale so that its code is known to work before it meets a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.bench import Bench, Ceiling
from benchmarks.gpu_check.scales import SCALES
from benchmarks.gpu_check.targets import Target, table


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | environment
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


def row_of(target, report):
    (row,) = (line for line in report.splitlines() if line.startswith(target.title))
    return row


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
    for target in Target:
        assert row_of(target, result.stdout).endswith("not measured  its code ran under the interpreter")


def test_a_real_scale_without_a_gpu_is_refused_with_every_figure_not_measured():
    result = gpu_check()
    assert result.returncode == 2
    assert "finds no GPU" in result.stderr
    assert all(row_of(target, result.stdout).endswith("not measured") for target in Target)


def test_the_table_holds_the_worst_figure_for_each_target_beside_its_ceiling():
    bench, copy = Bench(SCALES["tiny"]), Ceiling("a plain copy", 50e9)
    for work, seconds in (("gather", 1.0), ("scatter", 1.2)):
        bench.record_share(Target.CONTIGUOUS_COPY, work, copy, 48e9, seconds)
    for share in (0.01, 0.04, 0.02):
        bench.record(Target.SLOWING, share, f"at {share}")
    shown = [" ".join(row_of(target, table(bench.figures)).split()) for target in list(Target)[-3:]]
    assert shown[0].endswith(">= 85.0% 80.0%, MISSED scatter: 40.0 GB/s; a plain copy: 50.0 GB/s")
    assert shown[1].endswith(">= 3.00x not measured")
    assert shown[2].endswith("< 5.0% 4.0%, met at 0.04")


def test_a_step_is_charged_with_the_bytes_that_the_published_models_read():
    assert SCALES["8b"].shape.step_bytes == pytest.approx(2 * (8.03e9 - 128256 * 4096), rel=0.001)  # less the embedding
    assert SCALES["8b"].mixture.step_bytes == pytest.approx(3.70e9, rel=0.001)


def test_a_failed_check_is_named_and_the_rest_still_run(capsys):
    bench = Bench(SCALES["tiny"])
    with bench.checking("first"):
        raise AssertionError("they differ")
    with bench.checking("second"):
        pass
    assert bench.conclude() == 1
    report = capsys.readouterr().out
    assert all(text in report for text in ("they differ", "ok     second", "FAILED: first"))
