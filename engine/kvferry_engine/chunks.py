"""How a step's rows are shared among prompts. Pure functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from kvferry_engine.request import Request
from kvferry_engine.step import SHORT_EXTENSION, Step

_UNNOTICED_SECONDS = 0.05  # between two tokens of a stream
_PLAIN_STEPS = 4  # prompts that share steps this long with answers still get most of the device
_FEWEST_ROWS = 64  # fewer would spend much of the step on reading the weights


def rows_beside_answers(step_seconds: float, rows_per_second: float) -> int:
    """The most rows of prompts in a step that answers wait for. `step_seconds` is that of a step without any."""
    return max(_FEWEST_ROWS, int(max(_UNNOTICED_SECONDS, _PLAIN_STEPS * step_seconds) * rows_per_second))


def chunks(step: Step, prompts: Iterable[Request], budget: int, capture_rows: int) -> Iterator[tuple[Request, int]]:
    """Each prompt that gets some of `budget` rows, and up to which position. Add each to `step` before the next."""
    ready = sorted(prompts, key=lambda each: (each.account.served, each.prompt_end - each.scheduled > SHORT_EXTENSION))
    # A long prompt leaves up to half of the step to its tenant's short ones.
    kept = sum(r.prompt_end - r.scheduled for r in ready if r.short and r.account is ready[0].account)
    kept = min(kept, budget // 2)
    for request in ready:
        end = min(request.prompt_end, request.scheduled + budget - (0 if request.short else kept))
        if request.tracks:
            end = min(end, _capture_limit(step, request, capture_rows))
        if end > request.scheduled:
            kept = max(kept - (end - request.scheduled), 0) if request.short else kept
            budget -= end - request.scheduled
            yield request, end


def _capture_limit(step: Step, request: Request, capture_rows: int) -> int:
    """The position up to which the step has room for a request's captures."""

    def first(request: Request, start: int) -> int:
        return max(start, min(track.scheduled for track in request.tracks))

    used = sum(max(end - first(other, start), 0) for other, start, end, _ in step.spans if other.tracks)
    return first(request, request.scheduled) + capture_rows - used
