"""The cache of machine code, and the tiles of processors other than this one."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kvferry_kernels.cpu import compiler
from kvferry_kernels.cpu.compiler import Floats, Routine
from kvferry_kernels.cpu.cores import CoreTable
from kvferry_kernels.cpu.tape import Tape
from kvferry_kernels.cpu.team import Team


@pytest.fixture(scope="module")
def team():
    return Team(1, CoreTable(None))


@pytest.fixture
def start(team, tmp_path, monkeypatch):
    """Load and run a routine as a new process would, and say whether it had to be compiled."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    compiled, compile_routine = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *given: compiled.append(given) or compile_routine(*given))

    def load_and_run():
        @Routine
        def fill(task: int, workspace: Floats, out: Floats, value: float) -> None:
            out[task] = value

        compiled.clear()
        tape, out = Tape(torch.float32, 1), torch.zeros(3)
        tape.add(fill, 3, out, 2.5)
        team.run(tape)
        assert out.tolist() == [2.5] * 3
        return bool(compiled)

    return load_and_run


def test_a_second_start_compiles_nothing(start):
    assert [start(), start()] == [True, False]


@pytest.mark.parametrize("change", [("_sources", lambda: b"edited"), ("CPU_NAME", "generic")], ids=["source", "cpu"])
def test_code_is_not_reused_for_another_source_or_processor(start, monkeypatch, change):
    start()
    monkeypatch.setattr(compiler, *change)
    assert start()


@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_a_damaged_file_is_replaced(start, tmp_path, kept_bytes):
    start()
    (saved,) = (tmp_path / "home/kvferry/kernels").iterdir()
    saved.write_bytes(saved.read_bytes()[:kept_bytes])
    assert [start(), start()] == [True, False]


def test_without_a_home_the_cache_is_temporary_and_without_either_there_is_none(start, tmp_path):
    (tmp_path / "home").touch()  # A file in the way stops root too, as permissions would not.
    assert [start(), start()] == [True, False]
    (tmp_path / "temporary").rename(tmp_path / "gone")
    (tmp_path / "temporary").touch()
    assert [start(), start()] == [True, True]


def test_code_that_others_could_have_written_is_not_run(start, tmp_path):
    start()
    (tmp_path / "home/kvferry/kernels").chmod(0o777)
    assert start()


def python(script, **environment):
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_workers_that_compile_at_once_leave_one_whole_file(tmp_path):
    script = "import torch; from kvferry_kernels.cpu import rowwise; rowwise.ROUTINES[0].address(torch.float32)"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: python(script, XDG_CACHE_HOME=str(tmp_path)), range(2)))
    assert [path.is_file() for path in (tmp_path / "kvferry/kernels").iterdir()] == [True]


if platform.machine() == "x86_64":

    def test_the_tiles_of_the_other_vector_width_match_the_reference():
        # The tiles follow the first mention of a feature, and LLVM the last: AVX-512's tiles run on AVX2.
        features = compiler.CPU_FEATURES.split(",")
        first = [] if "+avx512f" in features else ["+avx512f"]
        script = f"""if True:
            import torch
            from kvferry_kernels.cpu import CpuKernels, mixture, product, rowwise, sampling, scoring
            from tests.kernels import cases, quantized_cases
            assert product.TILE_VECTORS == {4 if first else 2}
            mixture.ROUTINES = rowwise.ROUTINES = sampling.ROUTINES = scoring.ROUTINES = ()  # compiled only if used
            kernels = CpuKernels(cases.CPU, torch.bfloat16)
            for rows in range(1, 14):
                cases.check_linear(kernels, rows, 70, 150, bias=True)
                quantized_cases.check_linear(kernels, "int4", rows, 70, 150, 32, bias=True)
            cases.check_experts(kernels, 9, 70, 150, 3, 2, bias=True)
            for name in ("groups_of_three", "head_size_80", "page_of_128"):
                cases.check_attention(kernels, cases.STEPS[name])"""
        features = [*first, *(feature for feature in features if "avx512" not in feature), "-avx512f"]
        python(script, NUMBA_CPU_FEATURES=",".join(features))
