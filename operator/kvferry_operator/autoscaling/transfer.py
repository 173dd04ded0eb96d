"""Whether carrying KV to decode takes longer than computing it did, in which case the network bounds the service."""

from __future__ import annotations

from statistics import median

from kvferry_operator.autoscaling.reading import Reading

EVIDENCE_TOKENS = 4096  # the first reads pay for setting up a link
RECOVERED = 1.25  # a warning stands until transfer is this much faster, so that status does not flicker


def transports(reading: Reading) -> tuple[str, ...]:
    return tuple(sorted({name for worker in reading.workers.values() for name in worker.transports_used}))


def slow_transfer(reading: Reading, warned: str | None) -> str | None:
    """The warning. One that is `warned` already keeps its words, since every change is a write to the cluster."""
    decodes = reading.of("decode")
    tokens = sum(worker.prompt_tokens_by_source.get("peer", 0) for worker in decodes)
    seconds = sum(worker.transfer_seconds for worker in decodes)
    rates = [worker.prompt_tokens_per_second for worker in reading.of("prefill")]
    if tokens < EVIDENCE_TOKENS or not seconds or not rates:
        return None
    carried, computed = tokens / seconds, median(rates)
    if carried >= computed * (RECOVERED if warned else 1):
        return None
    return warned or (
        f"KV reaches decode at {carried:,.0f} tokens/s over {', '.join(transports(reading)) or 'the network'}, and "
        f"prefill computes it at {computed:,.0f}; set spec.rdma, use a faster network, or run without prefill workers"
    )
