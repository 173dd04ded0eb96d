"""One request as a worker sees it: its tokens, and how far their KV has got."""

from __future__ import annotations

from asyncio import TimerHandle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvferry_engine.cache.holding import Holding
from kvferry_protocol.keys import page_keys
from kvferry_protocol.messages import UNTAKEN_BYTES, FinishReason, Message, Origin, Sampling, Source

if TYPE_CHECKING:
    from kvferry_engine.captures.track import Track
    from kvferry_engine.fairness import Account
    from kvferry_engine.sampling.shaper import Shaper
    from kvferry_engine.speculation.drafter import Drafter


@dataclass(slots=True, eq=False)
class Request:
    id: str
    tokens: list[int] = field(repr=False)  # the prompt, then each token as it is committed
    root: bytes  # the parent of its first page
    sampling: Sampling | None  # None only fills pages
    max_length: int  # of prompt and answer together
    send: Callable[[Message], None]  # to the gateway that asked
    source: Source | None = None  # set until it has been fetched from
    tenant: str = ""
    shaper: Shaper | None = None
    shaped: int = 0  # tokens that its shaper has been sent
    drafter: Drafter | None = None
    unscored: range = range(0)  # the positions whose logits must still score the prompt's next token
    tracks: tuple[Track, ...] = ()
    untaken_bytes: int = 0  # of captures, sent and not yet passed on by the gateway
    paused: bool = False  # until the gateway has caught up
    stall: TimerHandle | None = None  # preempts it if the pause lasts

    keys: list[bytes] = field(default_factory=list)
    arrival: int = 0
    account: Account = field(init=False, repr=False)
    rank: int = 0  # a tenant's prompts are taken in this order
    short: bool = False  # one step could compute what is not cached of its prompt
    device_only: bool = False  # after a failed load, its next admission looks no further than the device
    origins: dict[int, Origin] = field(default_factory=dict)  # of the pages that it was brought, by index
    started: bool = False
    ended: bool = False  # finished or cancelled
    finish_reason: FinishReason | None = None

    # The rest is set at each admission.
    holding: Holding = field(init=False, repr=False)
    seat: int = -1
    leaving: bool = False  # gives up its seat and pages as soon as nothing is in flight
    fetching: bool = False
    interrupt: Callable[[], object] | None = None  # ends its wait for a holder or a grammar
    in_flight: int = 0  # steps, or a fetch, that may touch its pages
    cached: int = 0  # tokens that the worker's own tiers held
    prompt_end: int = 0  # after a preemption the prompt includes the answer so far
    scheduled: int = 0  # tokens whose KV is written, or will be by a step in flight
    computed: int = 0

    def extend_keys(self, page_size: int) -> None:
        parent = self.keys[-1] if self.keys else self.root
        self.keys += page_keys(parent, self.tokens[len(self.keys) * page_size :], page_size)

    def owe(self, size: int) -> None:
        self.untaken_bytes += size
        self.paused = self.untaken_bytes > UNTAKEN_BYTES
        if self.stall and not self.paused:
            self.stall.cancel()
            self.stall = None

    def whole_pages(self, page_size: int) -> int:
        """To sample, the last token must be computed here."""
        return (len(self.tokens) - (self.sampling is not None)) // page_size

    def reusable_pages(self, page_size: int) -> int:
        """How many pages may come from a cache. Logits and captures come only from tokens that are computed."""
        pages = self.unscored.start // page_size if self.unscored else self.whole_pages(page_size)
        for track in self.tracks:
            pages = min(pages, track.scheduled // page_size)
        return pages
