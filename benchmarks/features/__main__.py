"""Times every option, family and format against a plain request to a Llama: python -m benchmarks.features

The models have random weights and about 20 million of them in their layers, so a cost that does not shrink with the
model weighs far more here than in service. The plain request takes turns with each case, and the best round counts.
"""

from __future__ import annotations

import argparse
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import product
from typing import NamedTuple

from benchmarks.client import BenchmarkError
from benchmarks.counters import positive
from benchmarks.endpoints import markdown_table
from benchmarks.features.cases import BASE, MODELS, OUTPUT_TOKENS, Fields
from benchmarks.features.ways import Ways, start
from benchmarks.workloads import random_prompt
from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import ModelSettings

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Size(NamedTuple):
    answers: int
    prompt_tokens: int


SIZES = {"Small": Size(1, 16), "Large": Size(8, 64)}
WAYS = {"HTTP": Ways.http, "Python": Ways.python}
COLUMNS = list(product(SIZES, WAYS))
Clock = Callable[[], float]
_rng = random.Random(0)


def seconds(ways: Ways, options: Fields, column: tuple[str, str], clock: Clock) -> float:
    """Prompts are new each time. With `n` there are fewer of them, for as many answers."""
    size, choices = SIZES[column[0]], options.get("n", 1)
    prompts = [random_prompt(_rng, size.prompt_tokens) for _ in range(max(size.answers // choices, 1))]
    fields = {"temperature": 1, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True} | options
    began = clock()
    made = WAYS[column[1]](ways, prompts, fields)
    elapsed = clock() - began
    if made != (due := len(prompts) * choices * OUTPUT_TOKENS):
        raise BenchmarkError(f"{made} tokens were made when {due} were asked for")
    return elapsed


def rows(only: list[str], rounds: int, clock: Clock) -> Iterator[list[str]]:
    tokenizer = model_folder(ModelSettings(model=TOKENIZER), weights=False)
    with start(BASE, tokenizer) as base:
        plain = [min(seconds(base, {}, column, clock) for _ in range(rounds + 1)) for column in COLUMNS]
        yield ["plain", *(f"{each * 1000:.0f} ms" for each in plain)]
        for title, model in {"": BASE, **MODELS}.items():
            cases: dict[str, Fields] = ({title: {}} if title else {}) | model.options
            if not (names := [name for name in cases if not only or name in only]):
                continue
            with start(model, tokenizer) if title else nullcontext(base) as ways:
                for name in names:
                    yield [name, *(f"{ratio(base, ways, cases[name], each, rounds, clock):.2f}x" for each in COLUMNS)]


def ratio(base: Ways, ways: Ways, options: Fields, column: tuple[str, str], rounds: int, clock: Clock) -> float:
    rounds *= 2 if column[0] == "Small" else 1
    pairs = [(seconds(ways, options, column, clock), seconds(base, {}, column, clock)) for _ in range(rounds)]
    case, plain = map(min, zip(*pairs, strict=True))
    return case / plain


def main() -> None:
    names = [*BASE.options, *(name for title, model in MODELS.items() for name in (title, *model.options))]
    parser = argparse.ArgumentParser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("--only", nargs="+", action="extend", choices=names, default=[], help="(default: all)")
    parser.add_argument("--rounds", type=positive, default=2, help="small work has twice as many (default: 2)")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, which a busy machine disturbs less")
    options = parser.parse_args()
    table = []
    try:
        for row in rows(options.only, options.rounds, time.process_time if options.cpu_time else time.perf_counter):
            print(*row, file=sys.stderr)
            table.append(row)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    for name, size in SIZES.items():
        print(f"{name}: {size.answers} x {size.prompt_tokens} prompt tokens, and {OUTPUT_TOKENS} in each answer")
    print(markdown_table(["Case", *map(", ".join, COLUMNS)], table))


if __name__ == "__main__":
    main()
