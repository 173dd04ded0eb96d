"""The one signature of each operation. Models are written against `Kernels` and run unchanged on every device.

A forward pass touches activations only through these operations and through views (`view`, `split`, slices), because
a backend may record the operations and run them later. Activations are `[rows, ...]` with any row stride and the other
dimensions contiguous. No operation waits for the device or reads a tensor's values on the host.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, Literal

import torch
from torch import Tensor

from kvferry_kernels.collectives import Collectives, Weight
from kvferry_kernels.matrices import Matrix


@dataclass(frozen=True, slots=True)
class ClampedSwiglu:
    """gpt-oss's gate: `g * sigmoid(alpha * g) * (u + 1)`, with g at most `limit` and u within it either way."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu_tanh"] | ClampedSwiglu


@dataclass(frozen=True, slots=True)
class Batch:
    """Which token of which request each row of a step is.

    The first `single_rows` rows attend one by one: decoding requests, short extensions as several rows of one seat, and
    padding. The other rows form chunks, each a run of consecutive positions of one seat.
    """

    positions: Tensor  # [rows] int32
    seats: Tensor  # [rows] int32: the request's row in the block tables; -1 pads, stores nothing and attends to nothing
    single_rows: int
    chunk_starts: Tensor  # [chunks + 1] int32: the first row of each chunk, then the number of rows
    longest_chunk: int
    rank_rows: tuple[int, ...] = ()  # with data-parallel attention, the rows of every rank's batch; each is 1 or more


@dataclass(frozen=True, slots=True)
class PagedKV:
    """One layer's cache. Position p of a seat is token `p % page_size` of block `table[seat, p // page_size]`.

    Table entries that no row of the step can see are stale, and the unwritten tokens of a page may hold any bits.
    """

    keys: Tensor  # [blocks, kv_heads, page_size, head_dim], from `Kernels.page_views`
    values: Tensor  # likewise
    table: Tensor  # [seats, pages] int32, with any row stride


@dataclass(frozen=True, slots=True)
class PagedRows:
    """One vector for each token of one layer, which all heads share. It is paged like `PagedKV`."""

    rows: Tensor  # [blocks, page_size, size], from `Kernels.row_view`, with any block stride
    table: Tensor


@dataclass(frozen=True, slots=True)
class Latents:
    """One layer's cache in latent attention. A token's key is both parts together, and its value is the latent."""

    latent: PagedRows
    rotary: PagedRows  # on the same table


@dataclass(frozen=True, slots=True)
class Attend:
    """How a layer attends. Position p sees no later position, and all earlier ones unless limited here."""

    scale: float
    window: int = 0  # if set, p sees from p - window + 1
    chunk: int = 0  # if set, p sees from p - p % chunk
    sinks: Tensor | None = None  # [heads] float32: a score that joins each softmax and has no value


@dataclass(frozen=True, slots=True, eq=False)
class Rope:
    """Position p turns pair i of a head by `float32(p) * frequencies[i]`, and scales it by `magnitude`."""

    frequencies: Tensor  # [head_dim / 2] float32, on the device
    magnitude: float = 1.0
    growth: float = 0.0  # Llama 4's attention temperature: also scale by 1 + growth * ln(1 + (p + 1) // period)
    period: int = 1


@dataclass(frozen=True, slots=True)
class Grouping:
    """DeepSeek's choice: experts are ranked by `sigmoid(logit) + bias`, and only those of the best groups may win.

    Groups are equal runs of two or more experts, ranked by the sum of their best two, the lower group on a tie.
    """

    groups: int
    top_groups: int
    bias: Tensor  # [experts] float32; it has no part in the shares
    normalize: bool  # divide the sigmoid shares by their sum plus 1e-20, before `Router.scales`


@dataclass(frozen=True, slots=True)
class Router:
    """Takes each row's `top_k` largest logits, largest first and the lower expert on a tie, and gives each a share."""

    top_k: int
    shares: Literal["softmax", "sigmoid"]  # the softmax is over the chosen logits alone
    scales: Tensor | None = None  # [experts] float32: multiplies an expert's share
    grouping: Grouping | None = None


@dataclass(frozen=True, slots=True)
class Experts(Generic[Weight]):
    """Each expert is `down(gated(gate_up(x)))`, with the gate in the first half of `gate_up`'s outputs."""

    gate_up: Weight  # both from `Kernels.pack` of a stack of matrices
    down: Weight
    activation: Activation
    shares_scale_input: bool = False  # a share multiplies its expert's input, and not its output


@dataclass(frozen=True, slots=True)
class SamplingRows:
    """How to sample each row of logits. Every field is `[rows]`."""

    temperature: Tensor  # float32; 0 takes the first of the largest logits
    top_k: Tensor  # int32; keeps what is at least the k-th largest logit; 0 keeps all
    top_p: Tensor  # float32; then keeps a token while the strictly likelier ones hold less than this share
    seed: Tensor  # int64, not negative
    position: Tensor  # int32
    min_p: Tensor  # float32; last, keeps a token that is at least this many times as likely as the likeliest


@dataclass(frozen=True, slots=True)
class Adjustments:
    """Edits to the logits of some tokens, and masks over all of them. There may be no entries, and no masks."""

    starts: Tensor  # [rows + 1] int32: row r's edits are entries starts[r] to starts[r + 1]
    tokens: Tensor  # [entries] int32: at most once in a row; one outside the vocabulary is passed over
    penalties: Tensor  # [entries] float32, positive: divides a positive logit and multiplies a negative one
    biases: Tensor  # [entries] float32: then added
    mask_rows: Tensor  # [rows] int32: the row's mask, or -1
    masks: Tensor  # [masks, ceil(vocabulary / 32)] int32: token t gets -inf if bit t % 32 of word t // 32 is clear

    def check(self, rows: int, vocabulary: int) -> None:
        """Refuse shapes with which a kernel would read outside these tensors."""
        entries, words = self.tokens.numel(), -(-vocabulary // 32)
        lists = self.starts, self.penalties, self.biases, self.mask_rows
        shapes = [part.shape for part in lists]
        if shapes != [(rows + 1,), (entries,), (entries,), (rows,)] or self.masks.shape[1:] != (words,):
            raise ValueError(
                f"{rows} rows with {entries} entries and masks of {words} words cannot have starts, penalties, biases, "
                f"mask_rows and masks of shapes {[tuple(part.shape) for part in (*lists, self.masks)]}"
            )


def check_scoring(logits: Tensor, tokens: Tensor, top: int) -> None:
    """Refuse arguments with which `Kernels.score` would read outside them."""
    rows, vocabulary = logits.shape
    if not 0 <= top <= vocabulary:
        raise ValueError(f"cannot list the {top} likeliest of {vocabulary} tokens")
    if tokens.shape != (rows,):
        raise ValueError(f"{rows} rows need a token each, not tokens of shape {tuple(tokens.shape)}")


class Kernels(Collectives[Weight]):
    """The operations for one device. `dtype` is that of plain weights, and of KV unless `kv_dtype` is float8_e4m3fn.

    Storing to an FP8 cache rounds to the nearest value and saturates at 448 either way. It has no scales.
    """

    layout: str  # names the order of bytes in a page; part of the model fingerprint
    # A short extension runs as single rows, each reading the whole context, if that rereads no more tokens than this.
    cheap_rereads = 2**17
    kept_passes = 0  # for how many shapes of batch with chunks it pays to keep a `capture`

    def __init__(self, device: torch.device, dtype: torch.dtype, *, kv_dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype

    @abstractmethod
    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Weight:
        """Take an `[outputs, inputs]` matrix of any float dtype on the host, in whatever form `linear` reads best.

        An `[experts, outputs, inputs]` stack, with `[experts, outputs]` biases, is packed for `experts` instead.
        Without biases, it also serves `linear_heads`. A `Quantized` matrix stays as small as it is, and serves
        `linear`, `embed` and `experts`, which dequantize inside the product.
        """

    @abstractmethod
    def page_views(self, keys: Tensor, values: Tensor, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
        """View two `[blocks, page elements]` buffers as `PagedKV` wants them. Each head of a page stays contiguous."""

    def row_view(self, buffer: Tensor, size: int, *, scanned: bool = False) -> Tensor:
        """View a `[blocks, page elements]` buffer as `PagedRows` wants it. Rows that `select` reads are `scanned`."""
        return buffer.unflatten(1, (-1, size))

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """`[rows, inputs]` to `[rows, outputs]`."""

    def wide_linear(self, x: Tensor, weight: Weight) -> Tensor:
        """`linear` without rounding its float32 result, for scores that decide a choice."""
        return self.linear(x, weight)

    @abstractmethod
    def linear_heads(self, x: Tensor, weight: Weight) -> Tensor:
        """`[rows, heads, inputs]` to `[rows, heads, outputs]`, by a packed stack of one matrix for each head."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Centre and normalize `[rows, size]`, then scale and shift by float32 vectors."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """Normalize the last dimension of `[rows, size]` or `[rows, heads, size]` and scale by a float32 `weight`.

        With a `residual`, x is first added to it in place, and the sum is what is normalized.
        """

    @abstractmethod
    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        """`(x + y) * scale`, or `x * scale`, of `[rows, size]`."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replace `[rows, size]` by `cap * tanh(x / cap)`."""

    @abstractmethod
    def rotation(self, positions: Tensor, rope: Rope) -> Tensor:
        """Float32 `[rows, head_dim]`: each row's scaled cosines, then its sines. Positions run to tens of millions."""

    @abstractmethod
    def rotate(self, q: Tensor, cos_sin: Tensor) -> None:
        """Rotate `[rows, heads, head_dim]` in place by a `rotation` of n elements, which may be fewer than head_dim.

        Element i pairs with i + n / 2, and those from n on stay as they are.
        """

    @abstractmethod
    def rope_and_store(self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: PagedKV, batch: Batch) -> None:
        """`rotate` q, and store rotated `k` and plain `v` in the cache. Each is `[rows, heads, head_dim]`."""

    @abstractmethod
    def attention(self, q: Tensor, cache: PagedKV, batch: Batch, attend: Attend) -> Tensor:
        """`[rows, heads, head_dim]` to `[rows, heads * head_dim]`, reading pages in place. Padding rows give zeros."""

    @abstractmethod
    def store_rows(self, x: Tensor, cache: PagedRows, batch: Batch) -> None:
        """Store `[rows, size]` in the cache."""

    @abstractmethod
    def select(self, q: Tensor, head_weights: Tensor, keys: PagedRows, batch: Batch, top_k: int) -> Tensor:
        """The `top_k` positions, up to its own, that score highest for each row, the earlier on a tie.

        A position scores the sum over heads of `head_weights * relu(q . key)`, with q `[rows, heads, size]` and
        float32 `[rows, heads]` weights. The result is int32 `[rows, top_k]`: ascending positions, then -1. A padding
        row has only -1. Whatever the scores are, NaN included, the positions are distinct and can be seen.
        """

    @abstractmethod
    def latent_attention(
        self, q: Tensor, q_rotary: Tensor, cache: Latents, batch: Batch, scale: float, selected: Tensor | None = None
    ) -> Tensor:
        """Queries for each part of the key, `[rows, heads, size]`, to `[rows, heads, latent size]`.

        A row attends to all positions up to its own, or to those that `select` gave it, and then reads no others.
        Padding rows give zeros.
        """

    @abstractmethod
    def gated(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """`activation(gate) * up`, of `[rows, size]`."""

    @abstractmethod
    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """From `[rows, experts]`, the chosen experts (int32) and their shares (float32), each `[rows, top_k]`.

        Whatever the logits hold, NaN included, every choice names an expert that exists.
        """

    @abstractmethod
    def experts(self, x: Tensor, experts: Experts[Weight], chosen: Tensor, shares: Tensor) -> Tensor:
        """For each row, the sum of its chosen experts' outputs by their shares. Reads no expert that no row chose."""

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Rows `rows` (int32) of a two-dimensional activation."""

    @abstractmethod
    def put_rows(self, x: Tensor, out: Tensor, places: Tensor) -> None:
        """Copy each row of int32 `[rows, size]` to the row of `out` that `places` (int32) names, unless that is -1."""

    @abstractmethod
    def adjust(self, logits: Tensor, adjustments: Adjustments) -> Tensor:
        """An edited and masked float32 copy of `[rows, vocabulary]`. Made outside a pass, it outlives later ones."""

    @abstractmethod
    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        """One int32 token for each row: the kept token with the largest `logit / temperature + gumbel`.

        The noise is `reference.gumbel(seed, position, token)` on every backend, so a request's answer depends neither
        on its batch nor on the worker that continues it. The logits are activations, or float32 from `adjust`. Whatever
        they hold, NaN included, the token is inside the vocabulary.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """Float32 logprobs `[rows, 1 + top]`, and the int32 ids `[rows, top]` of the `top` likeliest tokens.

        Column 0 is for `tokens` (int32), and is -inf for one outside the vocabulary. The likeliest follow, likeliest
        first and the lower token on a tie. Made outside a pass, the results outlive later ones.
        """

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Run a forward pass once. The result is valid until the next pass."""
        return forward()

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record a forward pass, to be replayed on the same buffers with new contents.

        Capturing may run `forward`, which must therefore be safe to repeat. A replay's result is valid until the next
        pass, since all passes share their memory.
        """
        return forward

    def captured_rows(self, rows: int) -> int:
        """The padded size at which to capture and replay a batch of `rows` single rows."""
        return rows

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Held around each step, so that workers that share a machine's cores know who is using them."""
        yield
