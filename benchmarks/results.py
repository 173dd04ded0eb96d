"""The comparison's raw results, and the table and plot that are drawn from them alone.

A ratio is kvferry's advantage over the better peer: above 1 is better, whether the figure is a rate or a time.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

from benchmarks.client import BenchmarkError
from benchmarks.endpoints import markdown_table
from benchmarks.svg import box, text

FLEETS = SPLIT, WHOLE = "kvferry", "kvferry --prefill 0"
PEERS = LLAMA, VLLM = "llama.cpp", "vLLM"
_COLOURS = {SPLIT: "#1f6fb2", WHOLE: "#8fbbdf", LLAMA: "#d98324", VLLM: "#8a8f98"}
_WIDTH, _LEFT, _LONGEST, _TOP, _BAR, _MOST_RATIO = 900, 380, 400, 76, 11, 5


class Measure(msgspec.Struct, frozen=True):
    title: str
    unit: str
    target: float | None = None  # the least ratio
    limit: float | None = None  # or the largest figure


class Figure(msgspec.Struct):
    """Its dictionaries are by server."""

    measure: Measure
    samples: dict[str, list[float]] = {}  # one for each round
    notes: dict[str, str] = {}
    errors: dict[str, str] = {}
    cores: dict[str, float] = {}  # kept busy during its last turn, which shows a starved or misconfigured server
    drafted: dict[str, float] = {}  # the share of output tokens that were accepted drafts
    forced: dict[str, float] = {}  # and that a grammar drafted

    def median(self, server: str) -> float:
        return statistics.median(self.samples[server])

    def ratio(self, server: str) -> float | None:
        peers = [self.median(peer) for peer in PEERS if peer in self.samples]
        if not any(peers) or server not in self.samples:
            return None
        if self.measure.unit.endswith("/s"):
            return self.median(server) / max(peers)
        return min(peers) / self.median(server)


class Results(msgspec.Struct):
    model: str
    cores: int
    lengths: str
    rounds: int
    seed: str
    figures: list[Figure] = []
    remarks: list[str] = []

    def save(self, stem: Path) -> None:
        Path(f"{stem}.json").write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")
        Path(f"{stem}.svg").write_text(plot(self))


def load(paths: Sequence[Path]) -> Results:
    """The first run, in which the rows of later runs replace those of the same title."""
    try:
        runs = [msgspec.json.decode(path.read_bytes(), type=Results) for path in paths]
    except (OSError, msgspec.DecodeError) as error:
        raise BenchmarkError(f"cannot read the results: {error}") from None
    if len({(run.model, run.cores, run.lengths) for run in runs}) > 1:
        raise BenchmarkError("these results are of different models, cores or lengths")
    figures = {figure.measure.title: figure for run in runs for figure in run.figures}
    return msgspec.structs.replace(runs[0], figures=list(figures.values()))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _cell(figure: Figure, server: str) -> str:
    if server not in figure.samples:
        return "failed" if server in figure.errors else ""
    ratio = figure.ratio(server) if server in FLEETS else None
    return _number(figure.median(server)) + (f" ({ratio:.2f}x)" if ratio else "")


def _target(figure: Figure) -> str:
    target, limit, ratio = figure.measure.target, figure.measure.limit, figure.ratio(SPLIT)
    if limit and SPLIT in figure.samples:
        return f"under {limit:g} {figure.measure.unit}: {'met' if figure.median(SPLIT) < limit else 'missed'}"
    if target and ratio:
        return f"{target:.2g}x: {'met' if ratio >= target else 'missed'}"
    return ""


def table(figures: Sequence[Figure]) -> str:
    servers = [name for name in _COLOURS if any(name in f.samples or name in f.errors for f in figures)]
    lines = []
    for figure in figures:
        drafted = f"{figure.drafted[SPLIT]:.0%}" if SPLIT in figure.drafted else ""
        if figure.forced.get(SPLIT):
            drafted += f" ({figure.forced[SPLIT]:.0%} forced)"
        cells = [_cell(figure, server) for server in servers]
        lines.append([f"{figure.measure.title}, {figure.measure.unit}", *cells, _target(figure), drafted])
    return markdown_table(["Work", *servers, "Target", "Drafted"], lines)


def notes(figures: Sequence[Figure]) -> list[str]:
    lines = []
    for figure in figures:
        ranges = {s: f"{_number(min(v))} to {_number(max(v))}" for s, v in figure.samples.items() if len(v) > 1}
        for remarks in filter(None, [ranges, figure.notes, figure.errors]):
            lines.append(f"- {figure.measure.title}. " + "; ".join(f"{s}: {said}" for s, said in remarks.items()))
    return lines


def report(results: Results) -> str:
    heading = (
        f"{results.model} on {results.cores} cores, {results.lengths} lengths, {results.rounds} round(s), "
        f"seed {results.seed}."
    )
    return "\n".join([heading, "", table(results.figures), "", *notes(results.figures), "", *results.remarks])


def plot(results: Results) -> str:
    """A bar for each server, as a ratio to the better peer, and a mark at the target."""
    figures = [figure for figure in results.figures if figure.ratio(SPLIT) and not figure.measure.limit]
    row, scale = 5 * _BAR, _LONGEST / _MOST_RATIO
    height = _TOP + row * len(figures)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif">',
        box(0, 0, _WIDTH, height, "#fff"),
        text(12, 26, f"{results.model} on {results.cores} cores, against the better peer: longer is better", 16),
    ]
    for number, (name, colour) in enumerate([*_COLOURS.items(), ("Target", "#000")]):
        parts += [box(12 + 160 * number, 44, 11, 11, colour), text(28 + 160 * number, 54, name, 12)]
    for number, figure in enumerate(figures):
        top = _TOP + row * number
        parts.append(text(12, top + 26, figure.measure.title, 12))
        if figure.measure.target:
            parts.append(box(_LEFT + figure.measure.target * scale - 1, top - 3, 2, 2 * _BAR + 5, "#000"))
        for place, (server, colour) in enumerate(_COLOURS.items()):
            if ratio := figure.ratio(server):
                y = top + _BAR * place
                parts.insert(2, box(_LEFT, y, min(ratio, _MOST_RATIO) * scale, _BAR - 1, colour))  # under the marks
                label = f"{ratio:.2f}x, {_number(figure.median(server))} {figure.measure.unit}"
                clear = max(ratio, figure.measure.target or 0) if server in FLEETS else ratio
                parts.append(text(_LEFT + min(clear, _MOST_RATIO) * scale + 5, y + 9, label, 10))
    return "\n".join([*parts, "</svg>\n"])
