"""All that routing knows of the workers of one fingerprint: their pages, their load and their rates. It does no I/O.

A status is up to a second old, so the gateway books its own requests at once, and trusts a status only for the load
that other gateways brought.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from typing import Literal, NamedTuple

import numpy as np

from kvferry_gateway.captures import offers
from kvferry_gateway.index import Index
from kvferry_gateway.pressure import Pressure
from kvferry_gateway.routing import Disaggregate, Prompt, Workers, choose
from kvferry_protocol.keys import shared_pages
from kvferry_protocol.messages import Announce, CaptureKind, FetchFailure, Status
from kvferry_protocol.reach import needed_pages

Policy = Literal["cache-aware", "round-robin"]

NO_STATUS = Status(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
# Workers of one role are mostly alike, and their measurements are noisy. Within this factor of the median they count as
# equal, or the one that was lucky would get all the work and the others' caches would stay empty.
_ALIKE = 1.5
_PROOF_TOKENS = 2**14  # until it has computed this many, its rates are little more than one sample taken at start-up
# After so many failures of the network in a row, a worker's fetches are priced out for so many statuses.
_NETWORK_FAILURES: tuple[FetchFailure, ...] = ("unreachable", "timeout", "transfer")
_BROKEN_FAILURES, _BROKEN_STATUSES, _BROKEN_BYTE_SECONDS = 3, 30, 1.0
# For a worker that has not said.
_TOKENS_PER_SECOND, _STEP_SECONDS, _SEATS, _CAPACITY_PAGES = 1000.0, 0.02, 256, 2**16

_FIELDS = np.dtype(
    [(name, bool) for name in ("decodes", "transfers", "listed", "draining", "quiet", "tried", "proven")]
    + [(name, np.int64) for name in ("seed", "max_model_len", "seats", "queued_tokens", "requests", "turn")]
    + [("measured", float, 4)],  # seconds for a token, a step, a peer's byte and a disk's byte
    align=True,
)


@dataclass(slots=True, eq=False)
class Booking:
    """One request's claim on one worker, from routing until `Member.release`."""

    member: Member
    keys: Sequence[bytes]
    prompt_tokens: int
    compute_tokens: int
    first_new: bytes | None  # the first page that the worker gains by it, unless by a handover
    last_shared: bytes | None  # the page after which the request resumes

    @property
    def queued(self) -> bool:
        return self in self.member.queued


class Route(NamedTuple):
    decode: Member
    prefill: Member | None
    source: Member | None  # from which the one that computes the prompt fetches first
    resume_pages: int
    own_pages: int  # of those, what it holds or is already bringing
    seconds: float


class Member:
    """One worker."""

    def __init__(self, router: Router, announce: Announce) -> None:
        self.announce = announce
        self.status = NO_STATUS
        # What the slab holds is mostly evicted from the device, but the disk repeats both.
        sizes = announce.capacity_bytes
        capacity_bytes = max(sizes.get("device", 0) + sizes.get("host", 0), sizes.get("disk", 0))
        pages = capacity_bytes / sum(announce.page_bytes) if capacity_bytes else _CAPACITY_PAGES
        self.capacity_tokens = pages * announce.page_size
        self.index = router.index.add(math.ceil(pages * len(announce.reaches)))
        self.own_queued_tokens = 0  # whole prompts, which is the most that the worker's status counts of them
        self._router = router
        self._own_requests = self._own_compute_tokens = 0
        self._foreign_requests = self._foreign_queued_tokens = 0
        self.queued: dict[Booking, None] = {}
        self._failures_in_a_row = self._broken_statuses = 0

    def report(self, status: Status) -> None:
        pressure, number = self._router.pressure, self.index.number
        if self.status is NO_STATUS:
            pressure.found(number, _written_tokens(status))
        elif (written := _written_tokens(status) - _written_tokens(self.status)) > 0:
            pressure.reused(number, _reused_tokens(status) - _reused_tokens(self.status))
            pressure.wrote(number, written)
        broken = self._fetches_are_broken(status)
        self.status = status
        self._foreign_queued_tokens = max(0, status.queued_tokens - self.own_queued_tokens)
        self._foreign_requests = max(0, status.running + status.waiting - self._own_requests)
        self._set_load()
        peer, disk = (1 / rate if rate else 0 for rate in (status.peer_bytes_per_second, status.disk_bytes_per_second))
        token = 1 / (status.prompt_tokens_per_second or _TOKENS_PER_SECOND)
        self.set(
            "measured", (token, status.step_seconds or _STEP_SECONDS, _BROKEN_BYTE_SECONDS if broken else peer, disk)
        )
        self.set("tried", status.prompt_tokens_computed > 0)
        self.set("proven", status.prompt_tokens_computed >= _PROOF_TOKENS)
        self._router.rates = None

    def book(self, booking: Booking) -> Booking:
        self._own_requests += 1
        self.own_queued_tokens += booking.prompt_tokens
        self._own_compute_tokens += booking.compute_tokens
        self._set_load()
        self.set("turn", next(self._router.turns))
        self.queued[booking] = None
        self._bring(booking, booking.first_new)
        if booking.last_shared:
            self._router.sharers[booking.last_shared] += 1
        return booking

    def dequeue(self, booking: Booking, *, computed: bool) -> None:
        """The worker is done with the prompt. Only the first call counts."""
        if not booking.queued:
            return
        del self.queued[booking]
        if booking.first_new and not computed:
            self._pass_on(booking.keys, booking.keys.index(booking.first_new))
        self.own_queued_tokens -= booking.prompt_tokens
        self._own_compute_tokens -= booking.compute_tokens
        self._set_load()
        self._bring(booking, None)
        if computed:
            self.index.saw(booking.keys)

    def release(self, booking: Booking) -> None:
        self.dequeue(booking, computed=False)
        self._own_requests -= 1
        self._set_load()
        if booking.last_shared and (sharers := self._router.sharers.pop(booking.last_shared) - 1):
            self._router.sharers[booking.last_shared] = sharers

    def set(self, field: str, value: object) -> None:
        if self.index.number >= 0:
            self._router.table[field][self.index.number] = value

    def _bring(self, booking: Booking, first_new: bytes | None) -> None:
        """Say from which page on a booking brings its prefix to this worker, if it does."""
        coming = self._router.coming
        if booking.first_new and booking in coming.get(booking.first_new, ()):
            coming[booking.first_new].remove(booking)
            if not coming[booking.first_new]:
                del coming[booking.first_new]
        booking.first_new = first_new
        if first_new:
            coming.setdefault(first_new, []).append(booking)

    def _pass_on(self, keys: Sequence[bytes], first_new: int) -> None:
        """The request that was to bring these pages has gone, so the one that shares most of them will."""
        heir = max(self.queued, key=lambda booking: shared_pages(keys, booking.keys), default=None)
        if heir and (pages := shared_pages(keys, heir.keys) - first_new) > 0:
            tokens = min(pages * self.announce.page_size, heir.prompt_tokens - heir.compute_tokens)
            heir.compute_tokens += tokens
            self._own_compute_tokens += tokens
            if heir.first_new not in keys[:first_new]:
                self._bring(heir, keys[first_new])

    def _fetches_are_broken(self, status: Status) -> bool:
        before, after = (
            sum(each.fetch_failures_by_reason.get(reason, 0) for reason in _NETWORK_FAILURES)
            for each in (self.status, status)
        )
        self._failures_in_a_row += after - before
        self._broken_statuses -= 1
        if status.kv_bytes_received > self.status.kv_bytes_received:
            self._failures_in_a_row = self._broken_statuses = 0
        elif after > before and self._failures_in_a_row >= _BROKEN_FAILURES:
            self._broken_statuses = _BROKEN_STATUSES
        return self._broken_statuses > 0

    def _set_load(self) -> None:
        self.set("queued_tokens", self._own_compute_tokens + self._foreign_queued_tokens)
        self.set("requests", self._own_requests + self._foreign_requests)


class Router:
    def __init__(self, announce: Announce, policy: Policy) -> None:
        """For workers like the one that sent `announce`, which has yet to be added."""
        self.members: list[Member] = []
        self.page_size = announce.page_size
        self.index = Index(announce.reaches, announce.page_size)
        self.pressure = Pressure()
        self.table = np.zeros(0, _FIELDS)  # a row for each member
        self.rates: np.ndarray | None = None  # worked out from the table when they are next needed
        self.coming: dict[bytes, list[Booking]] = {}  # by first new page
        self.sharers: Counter[bytes] = Counter()  # by last shared page
        self.turns = count(1)
        self._page_bytes = announce.page_bytes
        self._round_robin = policy == "round-robin"

    def add(self, announce: Announce) -> Member:
        member = Member(self, announce)
        self.members.append(member)
        self.pressure.add(member.capacity_tokens)
        self.table = np.append(self.table, np.zeros(1, _FIELDS))
        for field, value in {
            "decodes": announce.role == "decode",
            "transfers": announce.transport is not None,
            "listed": True,
            "seed": _number(sha256(announce.worker_id.encode()).digest()),
            "max_model_len": announce.max_model_len,
            "seats": announce.seats or _SEATS,
        }.items():
            member.set(field, value)
        member.report(NO_STATUS)
        return member

    def remove(self, member: Member) -> None:
        self.table, self.rates = np.delete(self.table, member.index.number), None
        self.members.remove(member)
        self.pressure.remove(member.index.number)
        self.index.remove(member.index)

    def route(
        self,
        keys: Sequence[bytes],
        tokens: int,
        max_tokens: int,
        disaggregate: Disaggregate,
        captures: Collection[CaptureKind] = (),
        *,
        shunned: Collection[str] = (),
        continued: bool = False,
    ) -> Route | None:
        """`keys` are those of all but the last of a prompt's `tokens`. None if no worker could answer it.

        The workers whose ids are `shunned` do not answer it. Only a `continued` request holds up a draining worker.
        """
        table = self.table
        if captures:  # a worker that does not keep them can neither answer, nor fill, nor be fetched from
            table, keeps = table.copy(), [offers(member.announce, captures) for member in self.members]
            table["decodes"] &= keeps
            table["transfers"] &= keeps
        takes = table["decodes"] & ~table["draining"] & (table["max_model_len"] >= tokens + max_tokens)
        if shunned:
            takes &= [member.announce.worker_id not in shunned for member in self.members]
        if not takes.any():
            return None
        # A quiet worker may be frozen, and waiting for it would cost more than any fetch or fill saves.
        heard = ~table["quiet"]
        decodes = self._eligible(takes & heard if (takes & heard).any() else takes)
        transfers = table["transfers"] & heard & (continued | ~table["draining"])
        fills = ~table["decodes"] & transfers & ~table["draining"] & (table["max_model_len"] >= tokens)
        # Decode can do without prefill, so one that has left DNS is used only by decode workers that have left too.
        fills = self._eligible(fills & table["listed"] if table["listed"][decodes].any() else fills)
        held = self.index.match(keys)
        coming, most = self._coming_pages(keys), int(held.pages.max())
        # Requests that share a new prefix share its first page, whichever gateways they come through.
        prefix = _number(keys[min(most, len(keys) - 1)]) if keys else tokens
        lot = ((table["seed"] ^ prefix) * 0x2545F4914F6CDD1D >> 40 & 0xFFFFFF) / 2**24
        pressure = self.pressure.of(tokens - self.page_size * most)
        loads = table["queued_tokens"], table["requests"], table["seats"], *pressure
        workers = Workers(decodes, fills, transfers, held, coming, *loads, lot, *self._rates())
        sharers = self.sharers[keys[most - 1]] if most else 0
        prompt = Prompt(tokens, self.page_size, self._mean_page_bytes(len(keys)), max_tokens, sharers)
        plan = choose(prompt, workers, disaggregate, peer_fetch=not self._round_robin)

        computer = plan.decode if plan.prefill is None else plan.prefill
        prefill, source = (None if number is None else self.members[number] for number in (plan.prefill, plan.source))
        own_pages = int(max(held.pages[computer], coming[computer]))
        return Route(self.members[plan.decode], prefill, source, plan.resume_pages, own_pages, plan.seconds)

    def book(self, route: Route, keys: Sequence[bytes], tokens: int) -> tuple[Booking, Booking | None]:
        """Count a request against its decode and prefill workers, so that the next is routed with it in mind."""
        first_new = keys[route.own_pages] if route.own_pages < len(keys) else None
        last_shared = keys[route.resume_pages - 1] if route.resume_pages else None
        uncached = tokens - route.resume_pages * self.page_size
        decode, prefill = route.decode, route.prefill
        if not prefill:
            return decode.book(Booking(decode, keys, tokens, uncached, first_new, last_shared)), None
        # Nobody follows a handover: a follower could reach decode first, and would then compute the prefix again.
        tail = tokens - len(keys) * self.page_size
        return (
            decode.book(Booking(decode, keys, tokens, tail, None, last_shared)),
            prefill.book(Booking(prefill, keys, tokens, uncached - tail, first_new, None)),
        )

    def _eligible(self, able: np.ndarray) -> np.ndarray:
        listed = able & self.table["listed"]
        able = listed if listed.any() else able
        if self._round_robin:
            return able & (np.arange(len(able)) == np.where(able, self.table["turn"], np.inf).argmin())
        return able

    def _coming_pages(self, keys: Sequence[bytes]) -> np.ndarray:
        pages = np.zeros(len(self.members), np.int64)
        for key in self.coming.keys() & keys if self.coming else ():
            for booking in self.coming[key]:
                if (number := booking.member.index.number) >= 0:
                    pages[number] = max(pages[number], shared_pages(keys, booking.keys))
        return pages

    def _rates(self) -> np.ndarray:
        if self.rates is None:
            self.rates = self.table["measured"].T.copy()
            for role in (self.table["decodes"], ~self.table["decodes"]):
                if (own := self.rates[:2, role]).size:
                    ranked, last = np.sort(own), own.shape[1] - 1
                    median = np.sqrt(ranked[:, last // 2, None] * ranked[:, -(-last // 2), None])
                    differs = self.table["proven"][role] & ((own > median * _ALIKE) | (own < median / _ALIKE))
                    self.rates[:2, role] = np.where(differs, own, median)
            # A slow sample at start-up must not keep prefill from the first prompt, which would correct it.
            decodes = self.table["decodes"]
            if decodes.any() and not self.table["tried"][~decodes].any():
                best = self.rates[:2, decodes].min(axis=1, keepdims=True)
                self.rates[:2, ~decodes] = np.minimum(self.rates[:2, ~decodes], best)
        return self.rates

    def _mean_page_bytes(self, pages: int) -> float:
        groups = zip(self.index.reaches, self._page_bytes, strict=False)
        return sum(size * len(needed_pages(reach, pages, self.page_size)) for reach, size in groups) / max(pages, 1)


def _written_tokens(status: Status) -> int:
    return status.prompt_tokens_computed + status.generation_tokens + status.prompt_tokens_by_source.get("peer", 0)


def _reused_tokens(status: Status) -> int:
    return sum(
        tokens for origin, tokens in status.prompt_tokens_by_source.items() if origin not in ("peer", "computed")
    )


def _number(digest: bytes) -> int:
    return int.from_bytes(digest[:7])
