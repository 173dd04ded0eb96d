"""A batch's progress bar. The caller's thread draws it on standard error, and no stream is redirected."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from kvferry.offline.batch import Batch

_REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(batch: Batch, total: int) -> Iterator[Callable[[], None]]:
    """Gives a call that redraws the bar if that is due."""
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[speed]}"),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("Checking", total=total, speed="")
        drawn, began = time.monotonic(), None

        def update(now: float) -> None:
            nonlocal began
            if batch.checked < total:
                bar.update(task, completed=batch.checked)
            elif began is None:
                began = now
                bar.reset(task, description="Generating")
            elif now > began:
                bar.update(task, completed=batch.finished, speed=f"{batch.tokens / (now - began):,.0f} tokens/s")

        def tick() -> None:
            nonlocal drawn
            update(now := time.monotonic())
            if now - drawn >= _REDRAW_SECONDS:
                drawn = now
                bar.refresh()

        yield tick
        tick()
