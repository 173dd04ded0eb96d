"""Prometheus metrics, named like vLLM's. They are updated once for a request, and never for a token."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvferry_gateway.fleet import Fleet
from kvferry_gateway.replies import Usage

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)

# A field of Status, and its metric.
_WORKER_METRICS: dict[str, tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str]] = {
    "running": (GaugeMetricFamily, "num_requests_running", "Requests being computed."),
    "waiting": (GaugeMetricFamily, "num_requests_waiting", "Requests waiting for room."),
    "queued_tokens": (GaugeMetricFamily, "queued_tokens", "Prompt tokens not yet computed or fetched."),
    "pinned_pages": (GaugeMetricFamily, "pinned_pages", "Pages that cannot be evicted."),
    "kv_cache_usage": (GaugeMetricFamily, "kv_cache_usage_perc", "The pinned share of the KV cache, from 0 to 1."),
    "prompt_tokens_computed": (CounterMetricFamily, "prompt_tokens_computed", "Prompt tokens computed."),
    "preemptions": (CounterMetricFamily, "num_preemptions", "Requests preempted."),
    "kv_bytes_sent": (CounterMetricFamily, "kv_sent_bytes", "KV read by other workers."),
    "kv_bytes_received": (CounterMetricFamily, "kv_received_bytes", "KV read from other workers."),
    "fetch_failures": (CounterMetricFamily, "fetch_failures", "Fetches that fell back to computing."),
}


class _FleetCollector(Collector):
    def __init__(self, fleet: Fleet, model: str) -> None:
        self._fleet = fleet
        self._model = model

    def collect(self) -> Iterator[Metric]:
        workers = self._fleet.workers
        count = GaugeMetricFamily("kvferry:workers", "Connected workers.", labels=["model_name", "role"])
        for role in ("prefill", "decode"):
            count.add_metric([self._model, role], sum(worker.announce.role == role for worker in workers.values()))
        yield count
        for field, (kind, name, description) in _WORKER_METRICS.items():
            family = kind(f"kvferry:{name}", description, labels=["model_name", "role", "worker"])
            for worker_id, worker in workers.items():
                family.add_metric([self._model, worker.announce.role, worker_id], getattr(worker.status, field))
            yield family


class Metrics:
    def __init__(self, fleet: Fleet, model: str) -> None:
        self._model = model
        self._registry = registry = CollectorRegistry()
        registry.register(_FleetCollector(fleet, model))
        ProcessCollector(registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"kvferry:{name}", description, ["model_name", *labels], registry=registry)

        def seconds(name: str, description: str) -> Histogram:
            histogram = Histogram(f"kvferry:{name}", description, ["model_name"], registry=registry, buckets=_SECONDS)
            return histogram.labels(model)

        self._successes = counter("request_success", "Requests answered to the end.", "finished_reason")
        self._failures = counter("request_failure", "Requests that failed, by HTTP status; 499 is a hang-up.", "status")
        self._continuations = counter("request_continuations", "Moves to another decode worker.").labels(model)
        self._prompt = counter("prompt_tokens", "Prompt tokens.").labels(model)
        self._cached = counter("prompt_tokens_cached", "Prompt tokens that nobody computed.").labels(model)
        self._generated = counter("generation_tokens", "Tokens generated.").labels(model)
        self._first_token = seconds("time_to_first_token_seconds", "From arrival to the first token.")
        self._per_token = seconds("request_time_per_output_token_seconds", "A request's mean time between tokens.")
        self._latency = seconds("e2e_request_latency_seconds", "From arrival to the last token.")

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def used(self, usage: Usage, continuations: int) -> None:
        self._prompt.inc(usage.prompt_tokens)
        self._cached.inc(usage.cached_tokens)
        self._generated.inc(usage.completion_tokens)
        self._continuations.inc(continuations)

    def succeeded(self, finish_reason: str, tokens: int, first_token_seconds: float, seconds: float) -> None:
        self._successes.labels(self._model, finish_reason).inc()
        self._latency.observe(seconds)
        if tokens > 1:
            self._per_token.observe((seconds - first_token_seconds) / (tokens - 1))

    def failed(self, status: int) -> None:
        self._failures.labels(self._model, status).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)
