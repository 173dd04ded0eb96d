"""How far one request has got with one kind of capture."""

from __future__ import annotations

from dataclasses import dataclass

from kvferry_engine.cache.pool import Page
from kvferry_engine.captures.shapes import Capture


@dataclass(slots=True, eq=False)
class Track:
    """Each number is a position: that of the first row of which it is not yet true."""

    capture: Capture
    sent: int  # the gateway has it, or does not want it
    recorded: int  # replayed or committed; it starts on a page boundary, so that whole pages can be kept
    scheduled: int  # recorded, or part of a step in flight
    page: Page | None = None  # the slab page being filled, if there was room for one
