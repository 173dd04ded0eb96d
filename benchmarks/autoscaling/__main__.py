"""Runs the operator's autoscaler through a simulated day of each trace, against the smallest fixed fleet."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.autoscaling.compare import MET, Targets, autoscaled, smallest_fixed
from benchmarks.autoscaling.day import DAY_SECONDS, reshape
from benchmarks.traces.trace import read

_HEADER = "| Trace | Fixed fleet | Met | Worker-hours | Autoscaled: met | Worker-hours | Saved | Changes |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path, help="files in Mooncake's format")
    parser.add_argument("--peak", type=float, default=20, help="requests a second at noon")
    parser.add_argument("--first-token-seconds", type=float, default=10)
    parser.add_argument("--inter-token-seconds", type=float, default=0.05)
    options = parser.parse_args()
    targets = Targets(options.first_token_seconds, options.inter_token_seconds)
    print(_HEADER, "|---" * (_HEADER.count("|") - 1) + "|", sep="\n")
    for path in options.traces:
        day = reshape(read(path), options.peak)
        if not (found := smallest_fixed(day, DAY_SECONDS, targets)):
            raise SystemExit(f"no fleet meets these targets for {MET:.0%} of {path}; loosen them, or lower --peak")
        prefills, decodes, fixed = found
        scaled, counts = autoscaled(day, DAY_SECONDS, targets)
        print(
            f"| {path.stem} | {prefills} + {decodes} | {fixed.met:.1%} | {fixed.worker_hours:.0f} | {scaled.met:.1%} "
            f"| {scaled.worker_hours:.0f} | {1 - scaled.worker_hours / fixed.worker_hours:.1%} | {len(counts) - 1} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
