"""Which workers serve a request. Pure functions of numbers, with one element for each worker.

A plan's cost is in seconds: the predicted time to the first token, plus the time that it takes from others, now by
slowing their streams and later by evicting their pages. The cheapest plan wins. docs/routing.md explains the weights.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray

from kvferry_gateway.index import Match

Disaggregate = Literal["auto", "always", "never"]

# Computing a token twice costs the fleet more than it saves one request. Most so in a burst, where the wait is short
# and the prefix can be fetched by anyone once it is there.
RECOMPUTE_WEIGHT = 3
BURST_WEIGHT = 16
# A second copy adds nothing to the fleet's cache, so it costs all that it evicts, and this much besides.
# The requests that use a prefix at once share that cost, which is what makes a hot prefix spread.
COPY_WEIGHT = 1
# Pressures closer than the first are chosen between by lot. The second bounds the queue that pressure can cause.
LOT_PRESSURE = 0.1
MOST_PRESSURE = 8
# An answer's length is not known, and `max_tokens` is usually far above it.
ANSWER_TOKENS = 128
# The answers that are found holding seats are the long ones, and may be far longer.
SEATED_TOKENS = 2048
# A handover adds a step at prefill, a wait for the steps in flight at decode, and some round trips.
HANDOVER_STEPS = 3
HANDOVER_SECONDS = 0.005
# So few tokens ride in a step of decode's, which reads the weights anyway. At prefill they would need their own.
RIDING_TOKENS = 64
HOST_BYTES_PER_SECOND = 1e10


class Prompt(NamedTuple):
    tokens: int
    page_size: int
    page_bytes: float  # over all groups, and on average, since a window needs only its last pages
    max_tokens: int
    sharers: int  # unfinished requests that resumed where this one best can


class Workers(NamedTuple):
    """The fleet, as one request sees it."""

    decodes: ndarray  # whether it may answer this request
    fills: ndarray  # whether it may be its prefill worker
    transfers: ndarray  # whether it can send and receive pages
    held: Match
    coming_pages: ndarray  # its resume point once it has done what it was asked
    queued_tokens: ndarray
    requests: ndarray
    seats: ndarray
    evicting: ndarray  # for each new token, in tokens computed: the worth of what it evicts
    overwork: ndarray  # likewise, a charge for having done more than others lately
    lot: ndarray  # from 0 to 1, drawn from the prefix and the worker's id, and so the same at every gateway
    token_seconds: ndarray  # to compute one token of a prompt
    step_seconds: ndarray
    peer_byte_seconds: ndarray  # 0 while unknown, so that it is tried
    disk_byte_seconds: ndarray


class Plan(NamedTuple):
    """The prompt is computed by `prefill` if there is one, and else by `decode`, after a fetch from `source`."""

    decode: int
    prefill: int | None
    source: int | None
    resume_pages: int  # after which it is computed
    seconds: float


def choose(prompt: Prompt, workers: Workers, disaggregate: Disaggregate, *, peer_fetch: bool = True) -> Plan:
    """The cheapest plan. At least one worker must decode."""
    w, pages, held = workers, (prompt.tokens - 1) // prompt.page_size, workers.held.pages
    page_seconds = prompt.page_size * w.token_seconds
    fetch_page_seconds = prompt.page_bytes * w.peer_byte_seconds
    load_page_seconds = w.held.host_share * (prompt.page_bytes / HOST_BYTES_PER_SECOND)
    load_page_seconds += w.held.disk_share * w.disk_byte_seconds * prompt.page_bytes
    own = np.maximum(held, w.coming_pages)

    source = _best_holder(w, load_page_seconds)
    offered = int(held[source]) if peer_fetch and w.transfers[source] else 0
    from_source_seconds = fetch_page_seconds + load_page_seconds[source]
    resume = np.maximum(own, offered * (w.transfers & (from_source_seconds < page_seconds)))
    fetched = resume - own

    # Both roles must hold a prompt that is handed over, so a worker is weighed only against those of its own role.
    pressure = w.evicting + w.overwork
    pressure = np.minimum(pressure + _role_most(w, -pressure), MOST_PRESSURE) + LOT_PRESSURE * w.lot
    store_token_seconds = pressure * w.token_seconds
    copy_page_seconds = page_seconds * (COPY_WEIGHT + w.evicting) / (1 + prompt.sharers)
    role_pages = _role_most(w, held)
    waiting = w.queued_tokens * w.token_seconds + held * load_page_seconds

    # What it costs for each worker to be the one that computes the prompt.
    compute = prompt.tokens * w.token_seconds - resume * page_seconds
    held_elsewhere = np.maximum(held.max() - resume, 0)
    coming_elsewhere = own.max() - resume - held_elsewhere
    computing = waiting + fetched * from_source_seconds + compute
    computing += (RECOMPUTE_WEIGHT * held_elsewhere + BURST_WEIGHT * coming_elsewhere) * page_seconds
    computing += (prompt.tokens - own * prompt.page_size) * store_token_seconds
    computing += np.maximum(role_pages - own, 0) * copy_page_seconds

    def plan(decode: int, prefill: int | None, seconds: float) -> Plan:
        computer = decode if prefill is None else prefill
        return Plan(decode, prefill, source if fetched[computer] else None, int(resume[computer]), seconds)

    # On decode, a prompt stalls every stream and the next to arrive. One that is quicker than a handover is not felt,
    # and what follows the last whole page is computed there in any case.
    handover = HANDOVER_SECONDS + HANDOVER_STEPS * w.step_seconds
    answering = _answering_seconds(prompt, w)
    unfelt = np.maximum(handover, RIDING_TOKENS * w.token_seconds)
    stall = np.maximum((pages - resume) * page_seconds - unfelt, 0) * (w.requests + 1)
    decode, seconds = _cheapest(computing + stall + answering, w.decodes)
    alone = plan(decode, None, seconds)

    fills, receives = w.fills & w.transfers, w.decodes & w.transfers
    if disaggregate == "never" or not (fills.any() and receives.any()):
        return alone
    prefill, prefill_seconds = _cheapest(computing + handover, fills)
    receiving = waiting + (pages - held) * fetch_page_seconds + (role_pages - held) * copy_page_seconds
    receiving += (prompt.tokens - held * prompt.page_size) * store_token_seconds
    decode, decode_seconds = _cheapest(receiving + answering, receives)
    if held[decode] == pages:  # there is nothing to hand over
        return Plan(decode, None, None, pages, decode_seconds) if disaggregate == "always" else alone
    apart = plan(decode, prefill, prefill_seconds + decode_seconds)
    return apart if disaggregate == "always" or apart.seconds < alone.seconds else alone


def _role_most(w: Workers, values: ndarray) -> ndarray:
    """For each worker that could be chosen, the greatest value among those of its role that could."""
    fills = values[w.fills]
    return np.where(w.decodes, values[w.decodes].max(), fills.max() if len(fills) else 0)


def _best_holder(w: Workers, load_page_seconds: ndarray) -> int:
    """Of those that can give the most, the one with the fastest tier. The lot spreads the reads of a hot prefix."""
    offers = w.held.pages * w.transfers
    return _cheapest(load_page_seconds + 1e-12 * w.lot, offers == offers.max())[0]


def _answering_seconds(prompt: Prompt, w: Workers) -> ndarray:
    """Each of the answer's tokens is one more row in a step of every stream, and it may have to wait for a seat."""
    turns = np.maximum(w.requests + 1 - w.seats, 0) / w.seats
    seat_seconds = turns * SEATED_TOKENS * (w.step_seconds + w.seats * w.token_seconds)
    return min(prompt.max_tokens, ANSWER_TOKENS) * w.requests * w.token_seconds + seat_seconds


def _cheapest(seconds: ndarray, allowed: ndarray) -> tuple[int, float]:
    worker = int(np.where(allowed, seconds, np.inf).argmin())
    return worker, float(seconds[worker])
