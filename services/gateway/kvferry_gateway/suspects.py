"""Which requests may be killing workers. It does no I/O.

A crash is a strike against every request that the worker had, and two more tokens of an answer wipe its strikes out.
A worker that falls silent has crashed unless it comes back.

Most requests with a strike are bystanders, so from the second on they are tried apart, one to a worker. A request is
refused only when it has been the one likeliest cause more than once.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable, Collection
from functools import cached_property

import msgspec

from kvferry_gateway.errors import ApiError

# The first comes from the step that computes the prompt, and only the second shows that decoding works too.
PROOF_TOKENS = 2
APART_STRIKES = 2
GUILTY_STRIKES, GUILTY_SOLE_STRIKES = 3, 2
PREFILL_STRIKES = 2  # after which a request does without prefill, which fails nobody
MEMORY_SECONDS = 600
MAX_RECORDS = 2**14


class Record(msgspec.Struct, frozen=True):
    """What is held against a request."""

    strikes: dict[str, bool] = {}  # by crashed decode worker: whether no other request there had as many
    answered: int = 0  # how far its answer had got at the last of them
    prefills: frozenset[str] = frozenset()  # that crashed while filling it
    written: float = 0  # Unix time; of two records the later counts

    @property
    def guilty(self) -> bool:
        return len(self.strikes) >= GUILTY_STRIKES and sum(self.strikes.values()) >= GUILTY_SOLE_STRIKES

    @property
    def apart(self) -> bool:
        return len(self.strikes) >= APART_STRIKES


_CLEAN = Record()


class Suspects:
    """The records of this gateway and of those that it hears from, by a digest that tells nothing of the request."""

    def __init__(self, secret: str) -> None:
        self.key = hmac.digest(secret.encode(), b"suspects", "sha256")
        self.publish: Callable[[bytes, Record], None] = lambda digest, record: None
        self.struck: set[Conduct] = set()  # the live requests of this gateway that have a strike
        self._records: dict[bytes, Record] = {}  # oldest first
        self._changed = asyncio.Event()

    def __bool__(self) -> bool:
        while self._records and (len(self._records) > MAX_RECORDS or _expired(next(iter(self._records.values())))):
            del self._records[next(iter(self._records))]
        return bool(self._records)

    def get(self, digest: bytes) -> Record:
        record = self._records.get(digest, _CLEAN)
        return _CLEAN if _expired(record) else record

    def hear(self, digest: bytes, record: Record) -> None:
        if not self or record.written > self.get(digest).written:
            self._keep(digest, record)

    def write(self, digest: bytes, **changes: object) -> None:
        record = msgspec.structs.replace(self.get(digest), written=time.time(), **changes)
        self._keep(digest, record)
        self.publish(digest, record)

    def decode_crashed(self, worker_id: str, present: Collection[Conduct]) -> None:
        most = max((len(conduct.record.strikes) for conduct in present), default=0)
        likeliest = {conduct.digest for conduct in present if len(conduct.record.strikes) == most}
        for conduct in present:
            conduct.strike(worker_id, sole=likeliest == {conduct.digest})

    def prefill_crashed(self, worker_id: str, present: Collection[Conduct]) -> None:
        for digest in {conduct.digest for conduct in present}:
            if len(prefills := self.get(digest).prefills) < PREFILL_STRIKES:
                self.write(digest, prefills=prefills | {worker_id})

    def pardon(self, worker_id: str) -> None:
        """The worker is back under the same id, so it was only paused or cut off."""
        for conduct in self.struck:
            conduct.record = Record(_without(conduct.record.strikes, worker_id), conduct.record.answered)
        for digest, record in list(self._records.items()):
            if worker_id in record.strikes or worker_id in record.prefills:
                self.write(digest, strikes=_without(record.strikes, worker_id), prefills=record.prefills - {worker_id})

    def occupied(self, conduct: Conduct) -> set[str]:
        """The workers on which another suspect is being tried."""
        suspects = (other for other in self.struck if other.record.apart and other.digest != conduct.digest)
        return {other.tried_on for other in suspects if other.tried_on}

    def tried_with(self, conduct: Conduct) -> str | None:
        """The worker on which an equal request with a strike is being tried, such as another choice of its prompt."""
        return next(
            (other.tried_on for other in self.struck if other.tried_on and other.digest == conduct.digest), None
        )

    def goes_first(self, conduct: Conduct) -> bool:
        """Whether it is ahead of the suspects of other gateways that a same crash struck. Fewer strikes go first."""
        own, strikes = {other.digest for other in self.struck}, conduct.record.strikes
        return not any(
            (len(record.strikes), digest) < (len(strikes), conduct.digest)
            for digest, record in self._records.items()
            if record.apart and not record.guilty and digest not in own and record.strikes.keys() & strikes.keys()
        )

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def change(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    def _keep(self, digest: bytes, record: Record) -> None:
        self._records.pop(digest, None)
        self._records[digest] = record
        self.notify()


class Conduct:
    """One choice's own run of strikes. Equal requests that crashes hit side by side do not add theirs up."""

    def __init__(self, suspects: Suspects, identity: Callable[[], object]) -> None:
        """`identity` gives what a retry has in common with this request. It is not called while all is well."""
        self.record = _CLEAN
        self.answered = 0  # tokens that workers have made of it
        self.tried_on: str | None = None
        self._suspects, self._identity = suspects, identity

    @cached_property
    def digest(self) -> bytes:
        identity = msgspec.msgpack.encode(self._identity(), order="deterministic")
        return hmac.digest(self._suspects.key, identity, "sha256")[:16]

    @property
    def spares_prefill(self) -> bool:
        suspects = self._suspects
        return self.record.apart or (bool(suspects) and len(suspects.get(self.digest).prefills) >= PREFILL_STRIKES)

    def inherit(self) -> None:
        """Take up where an earlier try of the same request left off."""
        if self._suspects and (record := self._suspects.get(self.digest)).strikes and not record.guilty:
            self.record = record
            self._suspects.struck.add(self)

    def check(self) -> None:
        if self._suspects and (record := self._suspects.get(self.digest)).guilty:
            message = (
                f"{len(record.strikes)} decode workers in a row crashed while serving this request, "
                f"so it is refused for {MEMORY_SECONDS // 60} minutes"
            )
            raise ApiError(message, status=503, code="worker_lost")

    def strike(self, worker_id: str, *, sole: bool) -> None:
        suspects = self._suspects
        self.record, self.tried_on = Record(self.record.strikes | {worker_id: sole}, self.answered), None
        suspects.struck.add(self)
        if not suspects.get(self.digest).guilty:
            suspects.write(self.digest, strikes=self.record.strikes, answered=self.answered)

    def advance(self, answered: int, *, finished: bool) -> None:
        self.answered = answered
        if self.record.strikes and (finished or answered >= self.record.answered + PROOF_TOKENS):
            self.close()
            if (shared := self._suspects.get(self.digest)).strikes and not shared.guilty:
                self._suspects.write(self.digest, strikes={})

    def close(self) -> None:
        if self in self._suspects.struck:
            self.record, self.tried_on = _CLEAN, None
            self._suspects.struck.remove(self)
            self._suspects.notify()


def _expired(record: Record) -> bool:
    return time.time() - record.written > MEMORY_SECONDS


def _without(strikes: dict[str, bool], worker_id: str) -> dict[str, bool]:
    return {other: sole for other, sole in strikes.items() if other != worker_id}
