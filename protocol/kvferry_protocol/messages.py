"""What gateways and workers say to each other.

A gateway keeps one connection to each worker. The worker opens with `Announce`, and sends `Status` every second and
whenever it falls idle. One request goes like this:

    gateway -> prefill   Fill          prefill -> gateway   Accepted (or Failed), Started, Filled
    gateway -> decode    Generate      decode -> gateway    Accepted (or Failed), Started, Scored ..., Tokens ...
    decode -> prefill    Lease, Release, again and again, while NIXL carries the pages

`Generate` is sent once prefill has accepted, so that prefill knows which pages are coming when decode asks for them.
Closing a connection cancels its requests and ends its leases.

A worker that is told to stop says `draining` in a `Status` at once, and refuses new requests. It goes on with those
that it has, and lends its pages. A gateway moves its streams to other workers if there are any, and closes the
connection when it has no request there and none of its requests is still to fetch from there. The worker then exits.
"""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

from kvferry_protocol.keys import KEY_BYTES
from kvferry_protocol.reach import Reach
from kvferry_protocol.settings import Role

VERSION = 2
STATUS_SECONDS = 1.0
ROWS_BYTES = 2**22  # the most in one `Rows`, unless a single row is larger
UNTAKEN_BYTES = 2**25  # a request is paused while more of its rows than this have not been `Taken`
MAX_LEASE_PAGES = 2**14
MAX_LOGPROBS = 20
MAX_GRAMMAR_CHARACTERS = 2**20

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
Prompt = Annotated[list[Count], msgspec.Meta(min_length=1)]
Name = Annotated[str, msgspec.Meta(pattern=r"^[!-~]{1,200}\Z")]  # it goes into logs
Salt = Annotated[bytes, msgspec.Meta(max_length=64)]
Tenant = Annotated[str, msgspec.Meta(max_length=128)]  # a public label; tenants share a worker fairly
PageId = Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES + 1, max_length=KEY_BYTES + 1)]
CaptureKind = Literal["dsa_topk_indices", "routed_experts"]  # their order numbers their page groups
FinishReason = Literal["stop", "length"]
Tier = Literal["device", "host", "disk"]  # fastest first
Origin = Tier | Literal["peer", "computed"]
# The first three point at the network or a dead peer, and the next three at load.
FetchFailure = Literal["unreachable", "timeout", "transfer", "lease", "slab_full", "not_held", "disk"]


class Message(msgspec.Struct, tag=True):
    pass


Temperature = Annotated[float, msgspec.Meta(ge=0, le=100)]
RepetitionPenalty = Annotated[float, msgspec.Meta(ge=0.01, le=100)]
Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]
Bias = Annotated[float, msgspec.Meta(ge=-100, le=100)]
Alternatives = Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)]


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """Logits get the repetition penalty, then the other penalties and biases, then the grammar, then the rest."""

    max_tokens: Annotated[int, msgspec.Meta(ge=1)]
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    temperature: Temperature = 1.0  # 0 is greedy
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    top_k: Count = 0  # 0 keeps every token
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    stop_token_ids: frozenset[Count] = frozenset()  # the token that stops a request is sent too
    min_tokens: Count = 0  # of the whole answer, before which a stop token comes only if the grammar allows no other
    repetition_penalty: RepetitionPenalty = 1.0  # on tokens of the prompt and the answer
    presence_penalty: Penalty = 0.0  # these two count the answer alone
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Count, Bias] = {}
    # The JSON of a format of xgrammar's structural tags. The answer matches it, and then ends with a stop token.
    grammar: Annotated[str, msgspec.Meta(max_length=MAX_GRAMMAR_CHARACTERS)] | None = None
    # If set, each token comes with a `Score` that has this many alternatives.
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None  # no page holds logits, so the whole prompt is then computed


class Source(msgspec.Struct, frozen=True):
    """A worker to fetch pages from, at the address where the gateway discovered it."""

    worker_id: Name
    host: Name
    port: Port
    pages: Count | None = None  # the resume point that it can give; None if it is filling the whole prompt


# Gateway to worker. `id` is the request id, unique among a worker's live requests.


class Fill(Message):
    """Cache the whole pages of `tokens`, computing those that no tier holds and that `source` cannot give."""

    id: Name
    tokens: Prompt
    salt: Salt
    source: Source | None = None
    captures: dict[CaptureKind, Count] = {}  # also keep pages of these, from these positions on
    tenant: Tenant = ""


class Generate(Message):
    """Continue `tokens`, after fetching from `source` whatever pages of all but the last token it can give.

    With a grammar, it is accepted or fails once that has been compiled, which may take seconds.
    """

    id: Name
    tokens: Prompt
    salt: Salt
    sampling: Sampling
    source: Source | None = None
    answered: Count = 0  # how many of `tokens`, at their end, another worker made; `max_tokens` counts from after them
    captures: dict[CaptureKind, Count] = {}  # send `Rows` of these, from these positions on
    tenant: Tenant = ""
    continued: bool = False  # a worker had accepted this request, or its first choice, so a full queue must take it


class Taken(Message):
    """The gateway has passed on this many more bytes of a request's `Rows`."""

    id: str
    size: Count


class Cancel(Message):
    """Stop a request. Nothing answers it, and an unknown id is ignored."""

    id: str


# Worker to gateway.


class Announce(Message):
    worker_id: str  # new at every start
    role: Role
    fingerprint: str  # workers share pages only if theirs are equal
    page_size: Annotated[int, msgspec.Meta(ge=1)]
    reaches: Annotated[list[Reach], msgspec.Meta(min_length=1)]  # one for each layer group
    max_model_len: int
    vocab_size: int
    text_digest: str  # empty if its model came without a tokenizer
    device: str
    transport: str | None  # None where the worker cannot transfer pages
    page_bytes: list[int] = []  # for each layer group
    capacity_bytes: dict[Tier, int] = {}
    step_tokens: int = 0  # the most tokens in a step
    seats: int = 0  # the most requests running at once
    # The layers and width of a row of each kind that the model has, or None where returning it is not enabled.
    captures: dict[CaptureKind, tuple[int, int] | None] = {}
    # With data-parallel attention each rank announces itself, and a gateway finds the others by the first.
    rank: Count = 0
    rank_ports: Annotated[list[Port], msgspec.Meta(max_length=64)] = []  # of every rank, on the same host


class Status(Message):
    running: Count
    waiting: Count
    queued_tokens: Count  # prompt tokens accepted and not yet computed or fetched
    pinned_pages: Count
    kv_cache_usage: float  # the pinned share of the device's cache
    prompt_tokens_computed: int
    generation_tokens: int
    preemptions: int
    kv_bytes_sent: int
    kv_bytes_received: int
    fetch_failures: int
    fetch_failures_by_reason: dict[FetchFailure, int] = {}
    prompt_tokens_by_source: dict[Origin, int] = {}  # a handed-over token is computed at prefill, and peer at decode
    transfer_seconds: float = 0  # spent in the NIXL reads of `kv_bytes_received`
    cached_bytes: dict[Tier, int] = {}
    unsaved_pages: int = 0  # waiting to be written to disk
    drafted_tokens: int = 0  # guesses that steps checked
    accepted_tokens: int = 0  # those of them that were right
    forced_tokens: int = 0  # those of the right ones that a grammar gave
    draining: bool = False
    peers: list[str] = []  # the workers that it has a link to, for reading
    transports_used: list[str] = []  # what UCX chose for its reads so far, such as tcp/eth0
    # Recent rates. The first two are measured at start-up too; the others are 0 while unknown.
    prompt_tokens_per_second: float = 0
    step_seconds: float = 0  # of a step without a prompt's chunk
    peer_bytes_per_second: float = 0
    disk_bytes_per_second: float = 0


class Accepted(Message):
    id: str


class Failed(Message):
    """A grammar can also fail later, if it leads to where no token can follow."""

    id: str
    reason: Literal["too_long", "invalid", "grammar", "busy", "draining"]  # another worker may take the last two
    message: str


class Started(Message):
    """Work began; the first `resumed_tokens` tokens came from the cache or a fetch. Sent once for a request."""

    id: str
    resumed_tokens: Count


class Filled(Message):
    id: str


class Score(msgspec.Struct, array_like=True, gc=False):
    """A token's log probability and its likeliest alternatives', by the model alone: before anything in `Sampling`."""

    logprob: float
    top_tokens: list[Count]  # likeliest first
    top_logprobs: list[float]


class Scored(Message):
    """The scores of the prompt's tokens from `start`. They come in order from token 1, before any `Output`."""

    id: str
    start: int
    scores: list[Score]


class Rows(Message):
    """What was captured for the tokens from `start`, as little-endian int32 `[rows, layers, width]`.

    Each kind's rows come in order and once. A token's row comes before the `Output` of the token after it, and the
    first may come before `Started`.
    """

    id: str
    kind: CaptureKind
    start: int
    data: bytes


class Output(msgspec.Struct, array_like=True):
    id: str
    tokens: list[Count]
    finish_reason: FinishReason | None = None
    scores: list[Score] | None = None  # one for each token, if they were asked for


class Tokens(Message):
    """What one step made for the requests of this connection."""

    outputs: list[Output]


# Worker to worker. `id` names the lease, and is chosen by the reader.


class Lease(Message):
    """Pin the longest possible run of `pages`, from the first, in the holder's slab, from whichever tier has them."""

    id: int
    request_id: str
    pages: Annotated[list[PageId], msgspec.Meta(min_length=1, max_length=MAX_LEASE_PAGES)]


class Grant(Message):
    """The slab blocks of each leased page. If there are none, `coming` says whether to ask again."""

    id: int
    blocks: list[list[Count]]
    coming: bool = False


class Release(Message):
    id: int
    pages: Count = 0  # how many were read, from the first


class Released(Message):
    """`held` is false if the lease had run out, in which case what was read may be another page's bytes."""

    id: int
    held: bool


class Describe(Message):
    """Ask a holder how to reach its slab."""


class SlabAddress(Message):
    agent_metadata: bytes
    address: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    blocks: Count


ToWorker = Fill | Generate | Cancel | Taken | Lease | Release | Describe
FromWorker = (
    Announce | Status | Accepted | Failed | Started | Filled | Scored | Rows | Tokens | Grant | Released | SlabAddress
)
