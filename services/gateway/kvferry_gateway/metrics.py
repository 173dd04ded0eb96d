"""Prometheus metrics, named like vLLM's.

Workers' figures are read from their last status when scraped. The gateway's own are plain numbers that only the event
loop touches, so that a token costs one clock reading and one bisection, and no lock.
"""

from __future__ import annotations

import secrets
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry_gateway.deltas import Usage
from kvferry_gateway.errors import Queue
from kvferry_gateway.fleet import Fleet
from kvferry_gateway.totals import TenantTotals, Totals
from kvferry_protocol.messages import FetchFailure, FinishReason, Tier
from kvferry_protocol.settings import Role

_SECONDS = [float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]  # 1 ms to 10 minutes
_LABEL_VALUES = {
    "tier": get_args(Tier),
    "source": (*get_args(Tier), "peer", "computed"),
    "reason": get_args(FetchFailure),
}


class _WorkerMetric(NamedTuple):
    name: str  # a counter's ends in _total
    field: str
    description: str
    label: str | None = None  # of the keys, if the field is a dict


_WORKER_METRICS = [
    _WorkerMetric("num_requests_running", "status.running", "Requests being computed."),
    _WorkerMetric("num_requests_waiting", "status.waiting", "Requests waiting for room."),
    _WorkerMetric("queued_tokens", "status.queued_tokens", "Prompt tokens not yet computed or fetched."),
    _WorkerMetric("num_preemptions_total", "status.preemptions", "Requests preempted."),
    _WorkerMetric("pinned_pages", "status.pinned_pages", "Pages that cannot be evicted."),
    _WorkerMetric("kv_cache_usage_perc", "status.kv_cache_usage", "The pinned share of the KV cache, from 0 to 1."),
    _WorkerMetric("cache_used_bytes", "status.cached_bytes", "KV that a tier holds.", "tier"),
    _WorkerMetric("cache_capacity_bytes", "announce.capacity_bytes", "KV that a tier can hold.", "tier"),
    _WorkerMetric("unsaved_pages", "status.unsaved_pages", "Pages waiting to be written to disk."),
    _WorkerMetric("prompt_tokens_by_source_total", "status.prompt_tokens_by_source", "Prompt tokens.", "source"),
    _WorkerMetric("prompt_tokens_computed_total", "status.prompt_tokens_computed", "Prompt tokens computed."),
    _WorkerMetric(
        "generation_tokens_computed_total", "status.generation_tokens", "Tokens generated, as they are made."
    ),
    _WorkerMetric("spec_decode_num_draft_tokens_total", "status.drafted_tokens", "Tokens drafted."),
    _WorkerMetric("spec_decode_num_accepted_tokens_total", "status.accepted_tokens", "Drafted tokens that were kept."),
    _WorkerMetric("spec_decode_num_forced_tokens_total", "status.forced_tokens", "Kept tokens that a grammar drafted."),
    _WorkerMetric("kv_sent_bytes_total", "status.kv_bytes_sent", "KV read by other workers."),
    _WorkerMetric("kv_received_bytes_total", "status.kv_bytes_received", "KV read from other workers."),
    _WorkerMetric("nixl_xfer_time_seconds_total", "status.transfer_seconds", "Time spent reading from other workers."),
    _WorkerMetric("fetch_failures_total", "status.fetch_failures_by_reason", "Fetches that fell back.", "reason"),
    _WorkerMetric("prompt_tokens_per_second", "status.prompt_tokens_per_second", "Recent speed of computing prompts."),
    _WorkerMetric("step_seconds", "status.step_seconds", "Recent length of a step that computes no prompt."),
    _WorkerMetric("peer_bytes_per_second", "status.peer_bytes_per_second", "Recent speed of fetches; 0 if unknown."),
    _WorkerMetric("disk_bytes_per_second", "status.disk_bytes_per_second", "Recent speed of disk reads; 0 if unknown."),
]


class Histogram:
    def __init__(self, name: str, description: str) -> None:
        self.name, self.description = name, description
        self.counts = [0] * (len(_SECONDS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """Note `count` events that took `seconds` between them."""
        self.counts[bisect_left(_SECONDS, seconds / count)] += count
        self.seconds += seconds


class Metrics(Collector):
    def __init__(self, fleet: Fleet, model: str) -> None:
        self.first_token = Histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = Histogram("inter_token_latency_seconds", "From each token to the next.")
        self._per_token = Histogram("request_time_per_output_token_seconds", "A request's mean time between tokens.")
        self._latency = Histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._id = secrets.token_hex(6)
        self._fleet = fleet
        self._model = model
        self._tenants: defaultdict[str, TenantTotals] = defaultdict(TenantTotals)
        self._successes: Counter[tuple[str, str]] = Counter()
        self._failures: Counter[tuple[str, str]] = Counter()
        self._refusals: Counter[tuple[str, str]] = Counter()
        self._continuations = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def expect(self, tenants: Iterable[str]) -> None:
        """Export zeros from the start, since Prometheus sees no increase in a series' first sample."""
        for tenant in tenants:
            self._tenants.setdefault(tenant, TenantTotals())
            self._successes.update({(tenant, reason): 0 for reason in get_args(FinishReason)})
            self._failures.update({(tenant, status): 0 for status in ("500", "503")})
            self._refusals.update({(tenant, queue): 0 for queue in get_args(Queue)})

    def used(self, tenant: str, usage: Usage, continuations: int) -> None:
        totals = self._tenants[tenant]
        totals.prompt_tokens += usage.prompt_tokens
        totals.cached_tokens += usage.cached_tokens
        totals.generation_tokens += usage.completion_tokens
        self._continuations += continuations

    def succeeded(self, tenant: str, reason: str, tokens: int, first_token_seconds: float, seconds: float) -> None:
        self._tenants[tenant].answered += 1
        self._successes[tenant, reason] += 1
        self._latency.add(seconds)
        if tokens > 1:
            self._per_token.add((seconds - first_token_seconds) / (tokens - 1))

    def failed(self, tenant: str, status: int) -> None:
        self._tenants[tenant].failed += 1
        self._failures[tenant, str(status)] += 1

    def refused(self, tenant: str, queue: Queue) -> None:
        self._refusals[tenant, queue] += 1

    def totals(self) -> Totals:
        first, between = self.first_token, self.between_tokens
        return Totals(self._id, sum(first.counts), first.seconds, sum(between.counts), between.seconds, self._tenants)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._request_families()
        yield from self._worker_families()

    def _request_families(self) -> Iterator[Metric]:
        for name, field, description in (
            ("prompt_tokens_total", "prompt_tokens", "Prompt tokens."),
            ("prompt_tokens_cached_total", "cached_tokens", "Prompt tokens that nobody computed."),
            ("generation_tokens_total", "generation_tokens", "Tokens generated."),
        ):
            usage = (((tenant,), getattr(totals, field)) for tenant, totals in self._tenants.items())
            yield self._family(name, description, ["tenant"], usage)
        successes, failures = self._successes.items(), self._failures.items()
        yield self._family("request_success_total", "Requests answered.", ["tenant", "finished_reason"], successes)
        yield self._family(
            "request_failure_total", "Requests failed; 499 is a hang-up.", ["tenant", "status"], failures
        )
        refusals = self._refusals.items()
        yield self._family("request_refusals_total", "Requests given a 429.", ["tenant", "queue"], refusals)
        yield self._family("request_continuations_total", "Moves to another worker.", [], [((), self._continuations)])
        yield self._family("num_requests_held", "Requests waiting for a decode worker.", [], [((), self._fleet.held)])
        for histogram in (self.first_token, self.between_tokens, self._per_token, self._latency):
            family = HistogramMetricFamily(f"kvferry:{histogram.name}", histogram.description, labels=["model_name"])
            buckets = zip([*map(str, _SECONDS), "+Inf"], accumulate(histogram.counts), strict=True)
            family.add_metric([self._model], list(buckets), histogram.seconds)
            yield family

    def _worker_families(self) -> Iterator[Metric]:
        workers = self._fleet.workers
        roles = Counter(worker.announce.role for worker in workers.values() if not worker.announce.rank)
        yield self._family("workers", "Connected workers.", ["role"], (((r,), roles[r]) for r in get_args(Role)))
        for name, field, description, label in _WORKER_METRICS:
            samples: list[tuple[tuple[str, ...], float]] = []
            for worker_id, worker in workers.items():
                who, value = (worker.announce.role, worker_id), attrgetter(field)(worker)
                samples += (
                    [((*who, key), value.get(key, 0)) for key in _LABEL_VALUES[label]] if label else [(who, value)]
                )
            yield self._family(name, description, ["role", "worker", *filter(None, [label])], samples)

    def _family(
        self, name: str, description: str, labels: list[str], samples: Iterable[tuple[tuple[str, ...], float]]
    ) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"kvferry:{name}", description, labels=["model_name", *labels])
        for values, value in samples:
            family.add_metric([self._model, *values], value)
        return family
