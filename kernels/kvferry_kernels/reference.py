"""Each operation in plain PyTorch: slow, short, and what the other backends are tested against."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvferry_kernels.interface import (
    Activation,
    Adjustments,
    Attend,
    Batch,
    ClampedSwiglu,
    Experts,
    Grouping,
    Kernels,
    Latents,
    PagedKV,
    PagedRows,
    Rope,
    Router,
    SamplingRows,
)
from kvferry_kernels.matrices import Matrix, dense

_WORD = 0xFFFFFFFF


@dataclass(frozen=True, slots=True)
class DenseWeight:
    matrix: Tensor  # [outputs, inputs], or a stack of them
    bias: Tensor | None


def _mix(word: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on int64 tensors."""
    word = ((word ^ (word >> 16)) * 0x85EBCA6B) & _WORD
    word = ((word ^ (word >> 13)) * 0xC2B2AE35) & _WORD
    return word ^ (word >> 16)


def gumbel(seed: Tensor, position: Tensor, token: Tensor) -> Tensor:
    """Standard Gumbel noise that is a pure function of three int64 tensors. It lies between -2.82 and 16.64."""
    low = _mix((seed & _WORD) ^ _mix((position + 0x9E3779B9) & _WORD))
    high = _mix((seed >> 32) ^ low)
    bits = _mix(_mix(token ^ low) ^ high)
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return -torch.log(-torch.log(uniform))


def _rotated(x: Tensor, cos_sin: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.float().chunk(2, -1), cos_sin.unsqueeze(1).chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def _stored(x: Tensor, cache: Tensor) -> Tensor:
    if cache.dtype == torch.float8_e4m3fn:
        x = x.clamp(-448, 448)
    return x.to(cache.dtype)


def _rows_at(cache: PagedRows, seat: int, positions: Tensor) -> Tensor:
    page_size = cache.rows.shape[1]
    return cache.rows[cache.table[seat, positions // page_size], positions % page_size].float()


def _largest(scores: Tensor, count: int) -> Tensor:
    """The indices of the largest along the last dimension, the lower on a tie."""
    return scores.sort(descending=True, stable=True).indices[..., :count]


def _grouped_ranks(logits: Tensor, grouping: Grouping) -> Tensor:
    ranks = (logits.sigmoid() + grouping.bias).unflatten(1, (grouping.groups, -1))
    best = _largest(ranks.topk(2).values.sum(-1), grouping.top_groups)
    barred = torch.ones(ranks.shape[:2], dtype=torch.bool, device=logits.device).scatter(1, best, False)
    return ranks.masked_fill(barred.unsqueeze(2), -torch.inf).flatten(1)


class ReferenceKernels(Kernels[DenseWeight]):
    """Activations have the dtype of the weights, and arithmetic within an operation is float32."""

    layout = "token-major"

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> DenseWeight:
        """A quantized matrix is expanded here, and nowhere else."""
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return DenseWeight(dense(weight).to(self.device, self.dtype).contiguous(), bias)

    def page_views(self, keys: Tensor, values: Tensor, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
        return keys.unflatten(1, (kv_heads, -1, head_dim)), values.unflatten(1, (kv_heads, -1, head_dim))

    def embed(self, tokens: Tensor, weight: DenseWeight) -> Tensor:
        return weight.matrix.index_select(0, tokens)

    def linear(self, x: Tensor, weight: DenseWeight) -> Tensor:
        return functional.linear(x, weight.matrix, weight.bias)

    def wide_linear(self, x: Tensor, weight: DenseWeight) -> Tensor:
        return functional.linear(x.float(), weight.matrix.float(), None if weight.bias is None else weight.bias.float())

    def linear_heads(self, x: Tensor, weight: DenseWeight) -> Tensor:
        return torch.einsum("rhi,hoi->rho", x, weight.matrix).contiguous()

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        total = (x if residual is None else residual.add_(x)).float()
        return (total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return ((x.float() if y is None else x.float() + y) * scale).to(x.dtype)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.copy_(torch.tanh(x.float() / cap) * cap)

    def rotation(self, positions: Tensor, rope: Rope) -> Tensor:
        angles = torch.outer(positions.float(), rope.frequencies)
        scales = rope.magnitude * (1 + rope.growth * torch.log1p(((positions + 1) // rope.period).float()))
        return torch.cat((angles.cos(), angles.sin()), -1) * scales.unsqueeze(1)

    def rotate(self, q: Tensor, cos_sin: Tensor) -> None:
        turned = q[..., : cos_sin.shape[1]]
        turned.copy_(_rotated(turned, cos_sin))

    def rope_and_store(self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: PagedKV, batch: Batch) -> None:
        q.copy_(_rotated(q, cos_sin))
        real = batch.seats >= 0
        positions, page_size = batch.positions[real], cache.keys.shape[2]
        blocks = cache.table[batch.seats[real], positions // page_size]
        cache.keys[blocks, :, positions % page_size] = _stored(_rotated(k, cos_sin)[real], cache.keys)
        cache.values[blocks, :, positions % page_size] = _stored(v[real], cache.values)

    def attention(self, q: Tensor, cache: PagedKV, batch: Batch, attend: Attend) -> Tensor:
        _, kv_heads, page_size, head_dim = cache.keys.shape
        out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
        for row, (seat, position) in enumerate(zip(batch.seats.tolist(), batch.positions.tolist(), strict=True)):
            if seat < 0:
                continue
            first = max(0, position - attend.window + 1) if attend.window else 0
            first = max(first, position - position % attend.chunk) if attend.chunk else first
            seen = torch.arange(first, position + 1, device=q.device)
            blocks = cache.table[seat, seen // page_size]
            keys, values = (part[blocks, :, seen % page_size].float() for part in (cache.keys, cache.values))
            scores = torch.einsum("hgd,thd->hgt", q[row].float().view(kv_heads, -1, head_dim), keys) * attend.scale
            if attend.sinks is not None:
                scores = torch.cat((scores, attend.sinks.view(kv_heads, -1, 1)), -1)
            out[row] = torch.einsum("hgt,thd->hgd", scores.softmax(-1)[..., : len(seen)], values).flatten(0, 1)
        return out.flatten(1)

    def store_rows(self, x: Tensor, cache: PagedRows, batch: Batch) -> None:
        real = batch.seats >= 0
        positions, page_size = batch.positions[real], cache.rows.shape[1]
        blocks = cache.table[batch.seats[real], positions // page_size]
        cache.rows[blocks, positions % page_size] = _stored(x[real], cache.rows)

    def select(self, q: Tensor, head_weights: Tensor, keys: PagedRows, batch: Batch, top_k: int) -> Tensor:
        out = torch.full((len(q), top_k), -1, dtype=torch.int32, device=q.device)
        for row, (seat, position) in enumerate(zip(batch.seats.tolist(), batch.positions.tolist(), strict=True)):
            if seat >= 0:
                seen = _rows_at(keys, seat, torch.arange(position + 1, device=q.device))
                best = _largest(head_weights[row] @ (q[row].float() @ seen.T).relu(), top_k)
                out[row, : len(best)] = best.sort().values
        return out

    def latent_attention(
        self, q: Tensor, q_rotary: Tensor, cache: Latents, batch: Batch, scale: float, selected: Tensor | None = None
    ) -> Tensor:
        out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
        for row, (seat, position) in enumerate(zip(batch.seats.tolist(), batch.positions.tolist(), strict=True)):
            if seat >= 0:
                seen = torch.arange(position + 1, device=q.device) if selected is None else selected[row]
                latent, rotary = (_rows_at(part, seat, seen[seen >= 0]) for part in (cache.latent, cache.rotary))
                scores = q[row].float() @ latent.T + q_rotary[row].float() @ rotary.T
                out[row] = (scores * scale).softmax(-1) @ latent
        return out

    def gated(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        g, u = gate.float(), up.float()
        if isinstance(activation, ClampedSwiglu):
            g, u = g.clamp(max=activation.limit), u.clamp(-activation.limit, activation.limit) + 1
            g = g * torch.sigmoid(activation.alpha * g)
        else:
            g = functional.silu(g) if activation == "silu" else functional.gelu(g, approximate="tanh")
        return (g * u).to(gate.dtype)

    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        logits, grouping = logits.float(), router.grouping
        chosen = _largest(_grouped_ranks(logits, grouping) if grouping else logits, router.top_k)
        scores = logits.gather(1, chosen)
        shares = scores.softmax(-1) if router.shares == "softmax" else scores.sigmoid()
        if grouping and grouping.normalize:
            shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
        return chosen.int(), shares if router.scales is None else shares * router.scales[chosen]

    def experts(self, x: Tensor, experts: Experts[DenseWeight], chosen: Tensor, shares: Tensor) -> Tensor:
        def project(x: Tensor, weight: DenseWeight, expert: int) -> Tensor:
            bias = None if weight.bias is None else weight.bias[expert].float()
            return functional.linear(x, weight.matrix[expert].float(), bias)

        out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            share = shares[rows, ranks].unsqueeze(1)
            before, after = (share, 1) if experts.shares_scale_input else (1, share)
            gate, up = project(x[rows].float() * before, experts.gate_up, expert).chunk(2, -1)
            inner = ReferenceKernels.gated(self, gate, up, experts.activation)
            out.index_add_(0, rows, project(inner, experts.down, expert) * after)
        return out.to(x.dtype)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def put_rows(self, x: Tensor, out: Tensor, places: Tensor) -> None:
        out[places[places >= 0]] = x[places >= 0]

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> Tensor:
        out, starts = logits.to(torch.float32, copy=True), adjustments.starts.tolist()
        every = torch.arange(logits.shape[1], device=logits.device)
        for row, mask in enumerate(adjustments.mask_rows.tolist()):
            entries = torch.arange(starts[row], starts[row + 1], device=logits.device)
            entries = entries[torch.isin(adjustments.tokens[entries], every)]
            tokens, penalties = adjustments.tokens[entries], adjustments.penalties[entries]
            old = out[row, tokens]
            out[row, tokens] = torch.where(old > 0, old / penalties, old * penalties) + adjustments.biases[entries]
            if mask >= 0:
                out[row, (adjustments.masks[mask, every // 32] >> every % 32) & 1 == 0] = -torch.inf
        return out

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        tokens = torch.arange(logits.shape[1], device=logits.device)
        chosen = []
        for row, scores in enumerate(logits.float()):
            if rows.temperature[row] > 0 and scores.max().isfinite():
                scores = (scores - scores.max()) / rows.temperature[row]
                ranked = scores.sort(descending=True).values
                if 0 < rows.top_k[row] < len(ranked):
                    ranked = ranked[ranked >= ranked[rows.top_k[row] - 1]]
                if rows.top_p[row] < 1:
                    shares = ranked.double().softmax(0)
                    ranked = ranked[shares.cumsum(0) - shares < rows.top_p[row]]
                ranked = ranked[ranked >= rows.min_p[row].log()]
                noise = gumbel(rows.seed[row], rows.position[row].long(), tokens)
                scores = (scores + noise).masked_fill(scores < ranked[-1], -torch.inf)
            chosen.append(scores.argmax())
        return torch.stack(chosen).int()

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
        logprobs, ids = logits.float().log_softmax(1), _largest(logits, top)
        named = torch.arange(logits.shape[1], device=logits.device) == tokens.unsqueeze(1)
        given = logprobs.masked_fill(~named, -torch.inf).amax(1, keepdim=True)
        return torch.cat((given, logprobs.gather(1, ids)), 1), ids.int()
