"""Bounds what a gateway holds, and refuses the rest as early as it can. Tenants share every bound; see `Quota`.

A request is in the intake from its headers until a worker has accepted it: while its body is read, while it waits for a
thread, and while it waits for a worker. From when it is tokenized to its end, its choices are in flight.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from kvferry_gateway.errors import Overloaded, overloaded
from kvferry_gateway.fleet import Fleet
from kvferry_gateway.lanes import Lanes
from kvferry_protocol.quota import Quota

INTAKE_REQUESTS = 4096
INTAKE_BYTES = 2**27
# These two are for each decode worker. Its own bound comes first, but that lets a request's further choices pass.
CHOICES = 8192
PROMPT_TOKENS = 2**24
SHED_SECONDS = 0.25
_THREADS = 2  # a tenant's jobs in a lane, so that another tenant's waits behind no more

Result = TypeVar("Result")


class Admission:
    def __init__(self, fleet: Fleet, lanes: Lanes) -> None:
        self.lanes = lanes
        self.requests, self.body_bytes = Quota(INTAKE_REQUESTS), Quota(INTAKE_BYTES)
        self.choices, self.prompt_tokens = Quota(CHOICES), Quota(PROMPT_TOKENS)
        self._fleet = fleet
        self._accepted: Counter[str] = Counter()
        self._shedding: dict[str, tuple[float, int]] = {}  # by tenant: until when, and the workers' Retry-After
        self._turns: WeakValueDictionary[tuple[str, bool], asyncio.Semaphore] = WeakValueDictionary()

    @contextmanager
    def enter(self, tenant: str, *, generates: bool = False) -> Iterator[Ticket]:
        """Hold a request's place, from before its body is read. It raises a 429 if there is none."""
        if self.requests.refuses(tenant) or self.body_bytes.refuses(tenant):
            raise overloaded(1, "intake")
        if generates:
            self.check_flight(tenant)
            until, retry_seconds = self._shedding.get(tenant, (0, 0))
            if time.monotonic() < until:
                raise overloaded(retry_seconds)
        ticket = Ticket(self, tenant)
        try:
            yield ticket
        except Overloaded as error:
            # The next ones would be tokenized only to get the same answer, until one of the tenant's requests ends.
            if error.queue == "workers" and self._accepted[tenant]:
                self._shedding[tenant] = time.monotonic() + SHED_SECONDS, error.retry_seconds
            raise
        finally:
            ticket.release(self.requests, self.body_bytes, self.choices, self.prompt_tokens)
            if ticket.accepted:
                self._accepted[tenant] -= 1
                self._shedding.pop(tenant, None)

    def check_flight(self, tenant: str) -> None:
        if self.choices.refuses(tenant) or self.prompt_tokens.refuses(tenant):
            workers = max(len(self._fleet.able("decode")), 1)
            if self.choices.refuses(tenant, workers) or self.prompt_tokens.refuses(tenant, workers):
                raise overloaded(1, "choices")

    def accept(self, ticket: Ticket) -> None:
        """A worker has taken the request, so nothing more of it will be refused."""
        ticket.accepted = True
        ticket.release(self.requests, self.body_bytes)
        self._accepted[ticket.tenant] += 1

    def turn(self, tenant: str, huge: bool) -> asyncio.Semaphore:
        return self._turns.setdefault((tenant, huge), asyncio.Semaphore(_THREADS))


class Ticket:
    """What one request holds of each bound."""

    def __init__(self, admission: Admission, tenant: str) -> None:
        self.tenant = tenant
        self.accepted = False
        self._admission = admission
        self._held: Counter[Quota] = Counter()
        self._hold(admission.requests, 1)

    def received(self, size: int) -> None:
        """Bytes count as they come, so that a body that is only announced keeps nobody out."""
        if self._admission.body_bytes.refuses(self.tenant):
            raise overloaded(1, "intake")
        self._hold(self._admission.body_bytes, size)

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Work on the request's body, in the lane for its size."""
        admission = self._admission
        size = self._held[admission.body_bytes]
        return await admission.lanes.run(size, function, *arguments, turn=partial(admission.turn, self.tenant))

    def book(self, choices: int, prompt_tokens: int) -> None:
        self._admission.check_flight(self.tenant)
        self._hold(self._admission.choices, choices)
        self._hold(self._admission.prompt_tokens, prompt_tokens)

    def release(self, *quotas: Quota) -> None:
        for quota in quotas:
            quota.add(self.tenant, -self._held.pop(quota, 0))

    def _hold(self, quota: Quota, amount: int) -> None:
        self._held[quota] += amount
        quota.add(self.tenant, amount)
