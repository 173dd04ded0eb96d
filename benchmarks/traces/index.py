"""Measures a gateway's memory and routing time with a large fleet's pages in its index."""

from __future__ import annotations

import argparse
import random
import time

import numpy as np
import psutil
from msgspec.structs import replace

import kvferry_gateway.main  # noqa: F401 - its libraries are part of a gateway's memory
from benchmarks.traces.trace import ANNOUNCE
from kvferry_gateway.router import NO_STATUS, Member, Router
from kvferry_protocol.directory import PLACE_MASK, PLACES, Update, page_records
from kvferry_protocol.keys import page_id, page_keys, root_key
from kvferry_protocol.reach import Full, Reach, Sliding, needed_pages

PAGE_SIZE = 16
PROMPT_TOKENS = 8192
ROOT = root_key("", b"")
_UPDATE_PAGES = 2**13


def fill(router: Router, workers: int, pages: int) -> float:
    """Add workers that publish `pages` pages each. Returns the CPU seconds of the longest update."""
    rng, longest = np.random.default_rng(0), 0.0
    like = replace(ANNOUNCE, page_size=PAGE_SIZE, reaches=list(router.index.reaches))
    like = replace(like, page_bytes=[2**21] * len(like.reaches), capacity_bytes={"host": pages * 2**21})
    for number in range(workers):
        member = router.add(replace(like, worker_id=str(number), role="decode" if number % 2 else "prefill"))
        member.report(replace(NO_STATUS, running=number % 7, peer_bytes_per_second=5e9))
    for start in range(0, pages, _UPDATE_PAGES):
        for member in router.members:
            names = rng.integers(-(2**63), 2**63, min(_UPDATE_PAGES, pages - start)) & ~PLACE_MASK
            began = time.thread_time()
            member.index.apply(Update(False, names | PLACES["host"]))
            longest = max(longest, time.thread_time() - began)
    return longest


def hold(member: Member, keys: list[bytes]) -> None:
    for group, reach in enumerate(member.announce.reaches):
        needed = needed_pages(reach, len(keys), PAGE_SIZE)
        member.index.apply(Update(False, page_records({page_id(keys[page], group): "host" for page in needed})))


def routing_seconds(router: Router, holders: int, prompts: int) -> np.ndarray:
    """`[prompts, 2]`: the CPU time to hash each prompt, and in all. `holders` workers have some of it."""
    rng, seconds = random.Random(holders), []
    firsts = range(holders * prompts, (holders + 1) * prompts)
    for first in firsts:
        keys = page_keys(ROOT, range(first, first + PROMPT_TOKENS - 1), PAGE_SIZE)
        for member in rng.sample(router.members, holders):
            hold(member, keys[: rng.randint(1, len(keys))])
    for first in firsts:
        tokens = list(range(first, first + PROMPT_TOKENS))
        began = time.thread_time()
        keys = page_keys(ROOT, tokens[:-1], PAGE_SIZE)
        hashed = time.thread_time()
        route = router.route(keys, len(tokens), 256, "auto")
        assert route and bool(route.resume_pages) == bool(holders)
        router.book(route, keys, len(tokens))
        seconds.append((hashed - began, time.thread_time() - began))
    return np.array(seconds)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traces.index", description=__doc__)
    parser.add_argument("--tokens", type=int, default=500_000_000, help="in the whole index")
    parser.add_argument("--workers", type=int, default=100)
    parser.add_argument("--prompts", type=int, default=200, help="timed in each case")
    parser.add_argument("--window", type=int, help="add a sliding-window group of this many tokens")
    options = parser.parse_args(arguments)
    reaches: list[Reach] = [Full(), Sliding(options.window)] if options.window else [Full()]
    router = Router(replace(ANNOUNCE, page_size=PAGE_SIZE, reaches=reaches, page_bytes=[2**21] * 2), "cache-aware")

    began = time.thread_time()
    longest = fill(router, options.workers, options.tokens // PAGE_SIZE // options.workers)
    tokens = PAGE_SIZE * sum(member.index.published_pages for member in router.members)
    print(f"{tokens:,} tokens indexed in {time.thread_time() - began:.1f} s; longest pause {longest * 1e3:.0f} ms")
    print(f"resident memory: {psutil.Process().memory_info().rss / 2**30:.2f} GiB")
    for holders in (0, 1, options.workers):
        hashing, total = routing_seconds(router, holders, options.prompts).T * 1e3
        print(
            f"{PROMPT_TOKENS:,} tokens, partly on {holders} workers: median {np.median(total):.2f} ms"
            f" (hashing {np.median(hashing):.2f}), 99th percentile {np.percentile(total, 99):.2f} ms"
        )


if __name__ == "__main__":
    main()
