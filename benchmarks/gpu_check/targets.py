"""The figures that the GPU path is held to, and the table that closes a run. A figure that no card gave says so."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum


class Target(Enum):
    LLAMA_STREAM = "Llama, one stream: share of memory bandwidth", ">=", 0.8, "%"
    GPT_OSS_STREAM = "gpt-oss, one stream: share of memory bandwidth", ">=", 0.5, "%"
    LLAMA_PREFILL = "Llama, prefill: share of the matrix rate", ">=", 0.6, "%"
    GPT_OSS_PREFILL = "gpt-oss, prefill: share of the matrix rate", ">=", 0.6, "%"
    LLAMA_IDLE = "Llama: idle between decode steps", "<", 0.05, "%"
    GPT_OSS_IDLE = "gpt-oss: idle between decode steps", "<", 0.05, "%"
    THROUGHPUT = "Throughput against transformers' continuous batching", ">=", 2.0, "x"
    SINGLE_ROWS = "Decode attention against PyTorch's fastest kernel", ">=", 1.0, "x"
    CHUNKS = "Prefill attention against PyTorch's fastest kernel", ">=", 1.0, "x"
    CONTIGUOUS_COPY = "hicache: share of one contiguous pinned copy", ">=", 0.85, "%"
    PAGE_COPIES = "hicache against per-page copies", ">=", 3.0, "x"
    SLOWING = "hicache: slowing of concurrent decode", "<", 0.05, "%"

    def __init__(self, title: str, relation: str, bound: float, unit: str) -> None:
        self.title, self.relation, self.bound, self.unit = title, relation, bound, unit

    def margin(self, value: float) -> float:
        return self.bound - value if self.relation == "<" else value - self.bound

    def met_by(self, value: float) -> bool:
        return value < self.bound if self.relation == "<" else value >= self.bound

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.unit == "%" else f"{value:.2f}x"


@dataclass(frozen=True, slots=True)
class Figure:
    value: float
    basis: str  # the work, and the ceiling or the peer that it was held against


def table(figures: Mapping[Target, Figure], *, interpreted: bool = False) -> str:
    rows = [("Figure", "Target", "Measured", "Ceiling or peer on this card")]
    for target in Target:
        figure, measured, basis = figures.get(target), "not measured", ""
        if figure and interpreted:
            basis = "its code ran under the interpreter"
        elif figure:
            measured = f"{target.show(figure.value)}, {'met' if target.met_by(figure.value) else 'MISSED'}"
            basis = figure.basis
        rows.append((target.title, f"{target.relation} {target.show(target.bound)}", measured, basis))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
