"""Checks that no answer changes while a fleet's processes are killed, frozen, drained and cut off from each other."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.chaos import network
from tests.chaos.cluster import cluster_of, run
from tests.chaos.judge import CAPTURE_TIE, TOKEN_TIE
from tests.chaos.trial import trial
from tests.chaos.workload import FLAGS, save_model


async def main(options):
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="kvferry-chaos-"))

    def say(text):
        print(f"{time.monotonic() - began:4.0f} s  {text}", flush=True)

    say(f"logs are in {folder}")
    model = save_model(folder / "model")
    async with cluster_of(folder / "model", folder, *FLAGS, prefills=2, decodes=3) as cluster:
        say("the fleet is ready")
        report = await trial(cluster, model, options.seed, options.requests, options.faults, options.gap, say)

    print(f"\n{'Fault':<26}Times  Requests in flight there")
    for kind, times in sorted(Counter(strike.kind for strike in report.strikes).items()):
        print(f"{kind:<26}{times:5}  {sum(strike.requests for strike in report.strikes if strike.kind == kind):5}")
    figures = {
        "faults": len(report.strikes),
        "requests": report.requests,
        "choices": report.choices,
        "tokens": report.tokens,
        "continuations on another worker": report.continuations,
        **report.signs,
        f"choices whose tokens part where two scores are within {TOKEN_TIE:g}": report.ties["tokens"],
        f"choices whose captures part where two scores are within {CAPTURE_TIE:g}": report.ties["rows"],
        "problems": len(report.problems),
    }
    print("", *(f"{count:8,} {name}" for name, count in figures.items()), *report.problems[:20], sep="\n")
    return bool(report.problems)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=1000, help="the least number to send under faults")
    parser.add_argument("--faults", type=int, default=52)
    parser.add_argument("--gap", type=float, default=2, help="the least seconds between faults")
    options = parser.parse_args()
    if min(options.requests, options.faults) < 1:
        parser.error("--requests and --faults must be at least 1")
    sys.exit(run(main(options)) if network.available() else network.NEEDS)
