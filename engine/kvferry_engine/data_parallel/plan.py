"""How one step runs on every rank, given what each rank brings to it. Pure functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Shape(NamedTuple):
    """One rank's part of a step."""

    rows: int  # 1 or more, since an idle rank pads
    sampled: int
    replayable: bool  # it could run from a graph or a tape
    whole: bool  # rows that are not sampled must pass through all layers too, for their scores or captures
    context: int  # its longest, in tokens


class Plan(NamedTuple):
    replayed: bool
    whole: bool
    rank_rows: tuple[int, ...]
    tail_rows: tuple[int, ...]  # each rank's rows in the last layer; none if the step only fills pages, or is not cut


def plan_step(shapes: Sequence[Shape], captured_rows: Callable[[int], int]) -> Plan:
    """A graph holds the sizes of its collectives, so it runs only if all ranks can, and at one size."""
    rows = tuple(shape.rows for shape in shapes)
    if all(shape.replayable for shape in shapes):
        return Plan(True, False, (captured_rows(max(rows)),) * len(rows), ())
    if any(shape.whole for shape in shapes):
        return Plan(False, True, rows, ())
    # A rank that samples nothing still has a share of the last layer's experts, so it takes one row through.
    samples = any(shape.sampled for shape in shapes)
    return Plan(False, False, rows, tuple(max(shape.sampled, 1) for shape in shapes) if samples else ())
