"""Ends a worker's process if it stops making progress, so that its streams move and a new worker takes its place.

Progress is a step that ends. A prompt of any length is many steps, and no step waits for a peer, so neither is mistaken
for a hang.
"""

from __future__ import annotations

import asyncio
import faulthandler
import os
from collections.abc import Iterable

from kvferry_engine.engine import Engine
from kvferry_engine.step import Step
from kvferry_protocol.logs import log

TICK_SECONDS = 1.0
LEAST_STEP_SECONDS = 30.0
LOOP_SECONDS = 60.0
_SLACK = 10
_DOUBLING_CONTEXT = 2048  # no model's attention costs as much as the rest of a token in a shorter context


def allowed_seconds(step: Step, tokens_per_second: float, beside: Iterable[tuple[int, int]] = ()) -> float:
    """`beside` has the rows and the context of what other ranks run in the same step."""
    own = [(end - start, end) for _, start, end, _ in step.spans]
    tokens = sum(rows * (1 + context / _DOUBLING_CONTEXT) for rows, context in (*own, *beside))
    return LEAST_STEP_SECONDS + _SLACK * tokens / tokens_per_second


async def watch(engine: Engine) -> None:
    """It counts its own ticks, so time in which the whole process was stopped is not held against a step."""
    step, ticks = None, 0
    while True:
        # This timer is a thread in C, which runs even if the event loop is stuck or the GIL is never released.
        faulthandler.dump_traceback_later(LOOP_SECONDS, exit=True)
        await asyncio.sleep(TICK_SECONDS)
        step, ticks = (step, ticks + 1) if engine.step is step else (engine.step, 0)
        if step and ticks * TICK_SECONDS > allowed_seconds(
            step, engine.status().prompt_tokens_per_second, engine.beside
        ):
            log.error("a step has not ended after %.0f s, so this worker exits", ticks * TICK_SECONDS)
            faulthandler.dump_traceback()
            os._exit(1)
