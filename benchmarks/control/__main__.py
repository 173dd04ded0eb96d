"""Times the gateway and the scheduler with no model behind them: python -m benchmarks.control"""

from __future__ import annotations

import argparse
import sys
from statistics import median, quantiles

import uvloop

from benchmarks.client import BenchmarkError
from benchmarks.control.gateway import CONNECTIONS, PROMPT_TOKENS, start_gateway
from benchmarks.control.steps import REQUESTS, time_steps
from benchmarks.endpoints import markdown_table

TOKENS_PER_SECOND, REQUEST_SECONDS, STEP_SECONDS = 20_000, 0.003, 0.001


def _timed(title: str, seconds: list[float], cpu_seconds: float, target: float) -> list[str]:
    middle, tail = median(seconds), quantiles(seconds, n=100)[-1]
    figures = f"{middle * 1000:.2f} ms (p99 {tail * 1000:.2f})", f"{cpu_seconds * 1000:.2f} ms"
    return [title, *figures, f"under {target * 1000:g} ms", "met" if middle < target else "missed"]


async def gateway_rows(model: str) -> list[list[str]]:
    rows = []
    async with start_gateway(model) as gateway:
        for form in ("token ids", "text", "chat"):
            title = f"A request of {PROMPT_TOKENS:,} tokens, as {form}"
            rows.append(_timed(title, *await gateway.add(form, 300), REQUEST_SECONDS))
        for form in ("completions", "chats"):
            rates = await gateway.stream(3, chat=form == "chats")
            figures = (f"{rate:,.0f} tokens/s" for rate in (*rates, TOKENS_PER_SECOND))
            verdict = "met" if rates[0] >= TOKENS_PER_SECOND else "missed"
            rows.append([f"Streaming {CONNECTIONS} {form}, a token an event", *figures, verdict])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.control", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer is used")
    try:
        rows = uvloop.run(gateway_rows(parser.parse_args().model))
        rows.append(_timed(f"Committing and scheduling a step of {REQUESTS}", *uvloop.run(time_steps()), STEP_SECONDS))
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    print(markdown_table(["Work", "By the clock", "By its own CPU time", "Target", "Verdict"], rows))


if __name__ == "__main__":
    main()
