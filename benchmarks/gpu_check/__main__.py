"""The command. It exits with 1 if any check failed; a missed target is reported, and is no failure."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version

import torch

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.scales import SCALES
from benchmarks.gpu_check.targets import table
from tests.kernels.interpreting import speed_up

BUDGET_SECONDS = 540
# The parts that give the closing table come first. Each has the seconds that must be left for it to start.
PARTS = {
    "engine": 0,
    "attention": 0,
    "copies": 0,
    "agreement": 180,
    "kernels": 45,
    "quantized": 75,
    "latent": 45,
    "parallel": 120,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description="Check and time the GPU path.")
    parser.add_argument(
        "--scale",
        choices=SCALES,
        default="8b",
        help="8b is Llama-3.1-8B and gpt-oss-20b on a card of 80 GB (the default), 1b is Llama-3.2-1B on one of 24 GB, "
        "and tiny runs the same code without a GPU, under Triton's interpreter",
    )
    parser.add_argument("--only", choices=PARTS, action="append", help="run only this part (repeatable)")
    options = parser.parse_args()
    scale = SCALES[options.scale]
    if not scale.interpreted and not torch.cuda.is_available():
        print(table({}), flush=True)
        parser.error(f"torch {torch.__version__} finds no GPU; check the driver and the build, or try --scale tiny")
    os.environ["TRITON_INTERPRET"] = str(int(scale.interpreted))  # read when the parts first import Triton
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # or transformers would ask the hub for an attention kernel
    if scale.interpreted:
        speed_up()

    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    card = "No GPU, so the timings mean nothing" if scale.interpreted else torch.cuda.get_device_name()
    print(f"{card}. Python {platform.python_version()}, {versions}; scale {options.scale}")
    bench = Bench(scale)
    for part in options.only or PARTS:
        if not options.only and PARTS[part] and bench.elapsed_seconds + PARTS[part] > BUDGET_SECONDS:
            bench.omit(part, f"it might not end within {BUDGET_SECONDS} s, so run it with --only {part}")
            continue
        bench.heading(part)
        with bench.checking(part, quiet=True):
            import_module(f"benchmarks.gpu_check.{part}").run(bench)
    return bench.conclude()


if __name__ == "__main__":
    sys.exit(main())
