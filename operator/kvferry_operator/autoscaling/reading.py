"""What the gateways say in `/fleet`, and the load that two such readings show.

Every gateway reports every worker, so workers are merged by id. Counters are compared only within one id, which is new
at every start. Fields are optional where a gateway of an earlier release lacks them: upgrades restart no pod.
With data-parallel attention each rank is reported as a worker, and counts for its share of one pod.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import closing
from fractions import Fraction
from http.client import HTTPConnection
from statistics import median
from typing import NamedTuple

import msgspec

from kvferry_protocol.settings import Role

TIMEOUT_SECONDS = 2.0
MAX_BYTES = 2**24
MOST_ROOM = 2.0


class Worker(msgspec.Struct):
    id: str
    role: Role
    ranks: int = 1  # how many such entries its pod has
    running: int = 0
    waiting: int = 0
    seats: int = 0
    queued_tokens: int = 0
    kv_cache_usage: float = 0
    prompt_tokens_computed: int = 0
    generation_tokens: int = 0
    accepted_tokens: int = 0
    prompt_tokens_per_second: float = 0
    step_seconds: float = 0
    draining: bool = False
    transfer_seconds: float = 0
    prompt_tokens_by_source: dict[str, int] = {}
    transports_used: list[str] = []


class Totals(msgspec.Struct):
    id: str
    later_tokens: int = 0
    later_token_seconds: float = 0


class Report(msgspec.Struct):
    """One gateway's `/fleet`."""

    gateway: Totals
    workers: list[Worker]
    held: int = 0
    ever_held: int = 0


class Reading:
    def __init__(self, seconds: float, reports: Iterable[Report]) -> None:
        self.seconds = seconds
        self.reports = {report.gateway.id: report for report in reports}
        self.workers = {worker.id: worker for report in self.reports.values() for worker in report.workers}

    def of(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.role == role]


class Load(NamedTuple):
    """The time between two readings. Work is in seconds of one pod, and room in whole pods."""

    at: float
    seconds: float
    active: bool  # whether any request was served or held
    prefills: int  # pods that take requests
    decodes: int
    prompt_work: float  # that reached prefill
    queued_work: float
    room: float  # KV cache or seats, whichever is scarcer, that decode's requests need
    requests: int
    token_seconds: float  # between an answer's tokens; 0 if none was made


def fetch(host: str, port: int, key: str) -> Report:
    """It follows no redirect and uses no proxy, so the key goes to that pod alone."""
    with closing(HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", "/fleet", headers={"Authorization": f"Bearer {key}".encode()})
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"it answered {response.status}")
        return msgspec.json.decode(response.read(MAX_BYTES), type=Report)


def load_between(before: Reading, after: Reading) -> Load:
    prefills, decodes = after.of("prefill"), after.of("decode")
    rates = [each.prompt_tokens_per_second * each.ranks for each in prefills if each.prompt_tokens_per_second]
    token_work = 1 / median(rates) if rates else 0
    pairs = [(before.workers.get(worker.id, worker), worker) for worker in after.workers.values()]
    # It is negative where queued tokens were fetched or cancelled, which takes back what an earlier load counted.
    arrived = sum(
        new.prompt_tokens_computed - old.prompt_tokens_computed + new.queued_tokens - old.queued_tokens
        for old, new in pairs
        if new.role == "prefill"
    )
    worked = any(
        new.running
        or new.waiting
        or (new.generation_tokens, new.prompt_tokens_computed) != (old.generation_tokens, old.prompt_tokens_computed)
        for old, new in pairs
    )
    gateways = [(before.reports.get(name, report), report) for name, report in after.reports.items()]
    held = any(new.held or new.ever_held != old.ever_held for old, new in gateways)
    return Load(
        at=after.seconds,
        seconds=after.seconds - before.seconds,
        active=worked or held,
        prefills=_open_pods(prefills),
        decodes=_open_pods(decodes),
        prompt_work=arrived * token_work,
        queued_work=sum(worker.queued_tokens for worker in prefills) * token_work,
        room=sum(_room(worker) / worker.ranks for worker in decodes),
        requests=sum(worker.running + worker.waiting for worker in decodes),
        token_seconds=_token_seconds(pairs, gateways),
    )


def _open_pods(workers: list[Worker]) -> int:
    return math.ceil(sum(Fraction(1, worker.ranks) for worker in workers if not worker.draining))


def _room(worker: Worker) -> float:
    """A waiting request is taken to be as large as a running one.

    A queue keeps growing for as long as room is short, so its length overstates what is missing, and is capped.
    """
    requests = worker.running + worker.waiting
    cache = worker.kv_cache_usage * requests / max(worker.running, 1)
    return min(max(cache, requests / worker.seats if worker.seats else 0), MOST_ROOM)


def _steps_per_token(old: Worker, new: Worker) -> float:
    """An accepted draft is a token that took no step of its own."""
    tokens = new.generation_tokens - old.generation_tokens
    return 1 - (new.accepted_tokens - old.accepted_tokens) / tokens if tokens > 0 else 1


def _token_seconds(workers: list[tuple[Worker, Worker]], gateways: list[tuple[Report, Report]]) -> float:
    """A worker's step time leaves out steps with prompts in them, which the gateways' clocks do see."""
    decodes = [(old, new) for old, new in workers if new.role == "decode"]
    running = sum(new.running for _, new in decodes)
    step = sum(new.step_seconds * _steps_per_token(old, new) * new.running for old, new in decodes) / max(running, 1)
    tokens = sum(new.gateway.later_tokens - old.gateway.later_tokens for old, new in gateways)
    seconds = sum(new.gateway.later_token_seconds - old.gateway.later_token_seconds for old, new in gateways)
    return max(step, seconds / tokens if tokens else 0)
