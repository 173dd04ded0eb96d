"""Draws readings, in 80 columns. Pure functions; whatever came from the server goes in as `Text`, never as markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import get_args

from rich.console import Group
from rich.table import Table
from rich.text import Text

from kvferry.top.reading import Reading, WorkerReading, printable
from kvferry_protocol.messages import Tier
from kvferry_protocol.settings import Role
from kvferry_protocol.sizes import format_size

TIERS: tuple[Tier, ...] = get_args(Tier)
UNKNOWN = "-"


def view(url: str, readings: Sequence[Reading], problem: str | None = None) -> Group:
    """The last of `readings`. Rates are taken over as many of them as saw the same worker or gateway."""
    last = readings[-1]
    title = Text.assemble((printable(last.model), "bold"), f" at {url}")
    alarm = "" if any(worker.role == "decode" for worker in last.workers) else "No decode worker is connected."
    rates = _rates(readings)
    parts = _summary(readings, rates), "", _workers(last, rates), "", _tenants(last)
    return Group(title, Text(f"{problem}; trying again" if problem else alarm, "bold red"), *parts)


def _rates(readings: Sequence[Reading]) -> dict[str, list[float]]:
    """For each worker seen twice: prompt tokens computed, tokens generated and bytes fetched, a second."""

    def counters(worker: WorkerReading) -> tuple[int, ...]:
        return worker.prompt_tokens_computed, worker.generation_tokens, worker.kv_bytes_received

    oldest = {worker.id: (reading.taken, worker) for reading in reversed(readings) for worker in reading.workers}
    rates = {}
    for worker in readings[-1].workers:
        taken, before = oldest[worker.id]
        if seconds := readings[-1].taken - taken:
            pairs = zip(counters(worker), counters(before), strict=True)
            rates[worker.id] = [max(new - old, 0) / seconds for new, old in pairs]
    return rates


def _summary(readings: Sequence[Reading], rates: dict[str, list[float]]) -> Table:
    workers, new = readings[-1].workers, readings[-1].gateway
    old = next(reading.gateway for reading in readings if reading.gateway.id == new.id)
    sources, used, capacity, failures = (
        sum((Counter(getattr(worker, field)) for worker in workers), Counter())
        for field in ("prompt_tokens_by_source", "cached_bytes", "capacity_bytes", "fetch_failures_by_reason")
    )
    prompt, generated, fetched = (sum(rate[index] for rate in rates.values()) for index in range(3))
    first = _mean(new.first_token_seconds - old.first_token_seconds, new.first_tokens - old.first_tokens)
    later = _mean(new.later_token_seconds - old.later_token_seconds, new.later_tokens - old.later_tokens)
    counts = [f"{sum(worker.role == role for worker in workers)} {role}" for role in get_args(Role)]
    if draining := sum(worker.draining for worker in workers):
        counts.append(f"{draining} of them draining")
    lines = {
        "Workers": counts,
        "Each second": [f"{prompt:,.0f} prompt tokens", f"{generated:,.0f} generated", f"{_size(fetched)} fetched"],
        "Mean latency": [f"first token {first}", f"between tokens {later}"],
        "Prompts from": [f"{name} {_share(sources[name], sources.total())}" for name in (*TIERS, "peer", "computed")],
        "Cache": [f"{tier} {_share(used[tier], size)} of {_size(size)}" for tier, size in capacity.items()],
        "Fell back": [f"{reason} {count:,}" for reason, count in failures.most_common()] or ["never"],
    }
    table = Table.grid(padding=(0, 2))
    for name, items in lines.items():
        table.add_row(Text(name, "bold"), Text(", ".join(items)))
    return table


def _workers(reading: Reading, rates: dict[str, list[float]]) -> Table:
    table = _table("Worker", ["Run", "Wait", "Queued", "Prompt/s", "Gen/s", "Fetch/s", "Device", "Host", "Disk"])
    for worker in sorted(reading.workers, key=lambda worker: (worker.role != "prefill", worker.id)):
        rate = rates.get(worker.id)
        table.add_row(
            Text.assemble(printable(worker.id), ("\ndraining" if worker.draining else "", "yellow")),
            f"{worker.running:,}",
            Text(f"{worker.waiting:,}", "yellow" if worker.waiting else ""),
            f"{worker.queued_tokens:,}",
            *([f"{rate[0]:,.0f}", f"{rate[1]:,.0f}", _size(rate[2])] if rate else [UNKNOWN] * 3),
            *(_share(worker.cached_bytes.get(tier, 0), worker.capacity_bytes.get(tier, 0)) for tier in TIERS),
        )
    return table


def _tenants(reading: Reading) -> Table:
    table = _table("Tenant", ["Answered", "Failed", "Prompt tokens", "Cached", "Generated"])
    for label, totals in sorted(reading.gateway.tenants.items(), key=lambda item: -item[1].prompt_tokens):
        table.add_row(
            Text(printable(label) + (" (you)" if label == reading.tenant else "")),
            *(f"{count:,}" for count in (totals.answered, totals.failed, totals.prompt_tokens)),
            _share(totals.cached_tokens, totals.prompt_tokens),
            f"{totals.generation_tokens:,}",
        )
    return table


def _table(name: str, figures: Iterable[str]) -> Table:
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    table.add_column(name, overflow="fold")
    for figure in figures:
        table.add_column(figure, justify="right", no_wrap=True)
    return table


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else UNKNOWN


def _mean(seconds: float, count: int) -> str:
    return f"{seconds / count * 1000:,.1f} ms" if count else UNKNOWN


def _size(size: float) -> str:
    return format_size(round(size))
