"""Compiles every shape, format and KV dtype for every card, which takes too long for the tests.

python -m tests.kernels.compile_sweep [--target sm_90] [--match int4]
"""

import argparse
import sys
from itertools import product

import torch

from tests.kernels.compiling import TARGETS, compile_part
from tests.kernels.test_triton_compiled import FP8_KV, MXFP4_EXPERTS, PARTS, assert_fits, part

CODINGS = [("int8", 0), ("int8", 32), ("fp8", 0), ("fp8", 128), ("int4", 32), ("int4", 128), ("fp4", 32)]
CACHED = ("attention", "rope", "latent", "indexer")
SWEPT = {
    **PARTS,
    **{f"{name}, FP8 KV": sizes | FP8_KV for name, sizes in PARTS.items() if sizes["part"] in CACHED},
    **{f"Llama-3.1-8B linear, {coding}": part("linear", 4096, 6144, coding) for coding in CODINGS},
    **{f"Qwen3-30B-A3B experts, {coding}": part("experts", 2048, 768, 128, 8, coding=coding) for coding in CODINGS},
    "SmolLM2-360M linear, int4 with a short group": part("linear", 960, 1600, ("int4", 128), bias=True),
    "SmolLM2-360M linear, int8 in float32": part("linear", 960, 1600, ("int8", 32), dtype=torch.float32),
    "gpt-oss-20b experts, fp4": MXFP4_EXPERTS,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=TARGETS, help="repeatable; all by default")
    parser.add_argument("--match", default="", help="only the parts whose names contain this")
    arguments, failed = parser.parse_args(), False
    for target, name in product(arguments.target or TARGETS, (name for name in SWEPT if arguments.match in name)):
        for kernel in {kernel.key: kernel for kernel in compile_part(target, **SWEPT[name])}.values():
            try:
                assert_fits(kernel, target)
                verdict = "ok    "
            except AssertionError:
                verdict, failed = "FAILED", True
            usage = f"{kernel.registers} registers, {kernel.spill_bytes} B spilled, {kernel.shared_bytes} B shared"
            print(f"{verdict} {target} {name}: {kernel.name}, {usage}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
