"""What sliding windows save, by the real scheduler and cache with the model left out: python -m benchmarks.windows

The baseline is the same code told that every layer is a full one, which is what one pool for all layers comes to.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace

from kvferry_decode.main import POLICY
from kvferry_engine.cache.layout import LayerCache, Layout
from kvferry_engine.cache.pool import Pool
from kvferry_engine.request import Request
from kvferry_engine.scheduler import Scheduler
from kvferry_engine.step import STEPS_IN_FLIGHT, Step
from kvferry_protocol.messages import Sampling, Source
from kvferry_protocol.reach import Full, Sliding
from kvferry_protocol.settings import EngineSettings

GPT_OSS_20B = [LayerCache(Sliding(128), 8, 64), LayerCache(Full(), 8, 64)] * 12
GEMMA_3_12B = ([LayerCache(Sliding(1024), 8, 256)] * 5 + [LayerCache(Full(), 8, 256)]) * 8
_ELEMENT_BYTES = 2


@dataclass(frozen=True)
class Result:
    decoding: int  # requests that take a token in the step in which the first of them reaches its full length
    handover_bytes: int  # for one prompt


def compare(layers: list[LayerCache], tokens: int, requests_in_one_pool: float) -> tuple[Result, Result]:
    """With windows and with one pool, in the memory in which one pool holds so many requests of `tokens` tokens."""
    page_size = EngineSettings().page_size
    windowed = Layout(layers, page_size, _ELEMENT_BYTES)
    pooled = Layout([replace(layer, reach=Full()) for layer in layers], page_size, _ELEMENT_BYTES)
    memory = int(requests_in_one_pool * pooled.most_blocks(tokens, 0) * pooled.block_bytes)
    return _measure(windowed, memory, tokens), _measure(pooled, memory, tokens)


def _measure(layout: Layout, memory: int, tokens: int) -> Result:
    """Requests end at `tokens` tokens, and enough of them wait to fill a GPU decode worker at its default settings."""
    limits, fetching = POLICY.on_gpu, list[Request]()
    scheduler = Scheduler(
        Pool(layout, memory // layout.block_bytes),
        seats=limits.seats,
        step_tokens=limits.tokens,
        fetch=fetching.append,
        started=lambda _: None,
        filled=lambda _: None,
    )

    def request(number: int, length: int, source: Source | None = None) -> Request:
        return Request("", [number] * length, b"", Sampling(tokens), tokens, lambda _: None, source)

    scheduler.add(request(0, tokens - 1, Source("", "", 0)))
    scheduler.schedule()
    handover_blocks = sum(layout.groups[group].blocks for _, group in fetching[0].holding.missing())
    scheduler.cancel(fetching[0])
    scheduler.fetched(fetching[0], whole=False)

    # An answer of an eighth of the length outlasts the computing of every prompt that is admitted after it.
    first = request(1, tokens - tokens // 8)
    scheduler.add(first)
    for number in range(2, 2 + scheduler.pool.blocks // layout.most_blocks(tokens // 2, 0)):
        scheduler.add(request(number, tokens - tokens // 8))
    flying: deque[Step] = deque()
    while True:
        while len(flying) < STEPS_IN_FLIGHT and (step := scheduler.schedule()):
            flying.append(step)
        step = flying.popleft()
        grown = scheduler.commit(step, [0] * len(step.spans))
        if first.ended:
            return Result(len(grown), handover_blocks * layout.block_bytes)


def main() -> None:
    for name, layers, tokens, requests in (
        ("gpt-oss-20b", GPT_OSS_20B, 8192, 100),
        ("Gemma 3 12B", GEMMA_3_12B, 32_768, 4),
    ):
        windowed, pooled = compare(layers, tokens, requests)
        print(
            f"{name}, {tokens:,} tokens: {windowed.decoding} requests decode at once against {pooled.decoding} "
            f"({windowed.decoding / pooled.decoding:.2f}x); a handover is {windowed.handover_bytes / 2**20:,.0f} MiB "
            f"against {pooled.handover_bytes / 2**20:,.0f} ({pooled.handover_bytes / windowed.handover_bytes:.2f}x)"
        )


if __name__ == "__main__":
    main()
