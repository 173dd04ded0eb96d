"""Comparisons of any `Kernels` with the reference. `CASES[name](kernels)` raises AssertionError if they disagree.

A case reaches a backend only through the interface: it asks what dtype activations have, fills caches with
`rope_and_store`, and runs each operation inside `run`. Nothing here needs pytest, since the GPU check uses it too.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch

from kvferry_kernels.interface import Attend, ClampedSwiglu, Experts, PagedKV, Rope, Router
from kvferry_kernels.reference import ReferenceKernels
from tests.kernels.comparing import CPU, activation_dtype, assert_close, both, ints, make_batch, place, run, seeded
from tests.kernels.latent_cases import LATENT_CASES
from tests.kernels.logit_cases import LOGIT_CASES


def check_linear(kernels, rows, inputs, outputs, bias=False):
    dtype = activation_dtype(kernels)
    x = torch.randn(rows, inputs).to(dtype)
    matrix = (torch.randn(outputs, inputs) * inputs**-0.5).to(kernels.dtype)
    offset = torch.randn(outputs).to(kernels.dtype) if bias else None
    reference = ReferenceKernels(CPU, torch.float32)
    expected = reference.linear(x.float(), reference.pack(matrix, offset)).to(dtype)
    actual = run(kernels, partial(kernels.linear, place(x, kernels.device), kernels.pack(matrix, offset)))
    assert_close(actual, expected)


def check_embed(kernels):
    matrix, tokens = torch.randn(77, 40), [76, 0, 17, 17, 33]
    actual = run(kernels, partial(kernels.embed, ints(tokens, kernels.device), kernels.pack(matrix)))
    assert torch.equal(actual.float(), matrix[tokens].to(kernels.dtype).float())


def check_take_rows(kernels):
    x, rows = torch.randn(9, 50).to(activation_dtype(kernels)), [8, 0, 3, 3]
    actual = run(kernels, partial(kernels.take_rows, place(x, kernels.device), ints(rows, kernels.device)))
    assert torch.equal(actual, x[rows])


def check_rms_norm(kernels, shape, residual=False, magnitude=1.0):
    x, stream = ((torch.randn(shape) * magnitude).to(activation_dtype(kernels)) for _ in range(2))
    weight = 1 + torch.randn(shape[-1]) * 0.2

    def outcome(backend):
        given, total = place(x, backend.device), place(stream, backend.device) if residual else None
        return run(backend, partial(backend.rms_norm, given, weight.to(backend.device), 1e-5, total)), given, total

    (actual, given, total), (expected, _, expected_total) = map(outcome, both(kernels))
    assert_close(actual, expected)
    assert torch.equal(given.cpu(), x)
    if residual:
        assert_close(total, expected_total)


def check_add(kernels, rows, size, second, scale=1.0):
    x, y = torch.randn(2, rows, size).to(activation_dtype(kernels))

    def outcome(backend):
        given, other = place(x, backend.device), y.to(backend.device, copy=True) if second else None
        total = run(backend, partial(backend.add, given, other, scale))
        assert torch.equal(given.cpu(), x)
        return total

    assert_close(*map(outcome, both(kernels)))


def run_in_place(kernels, operation, x, *arguments):
    given = place(x, kernels.device)
    return run(kernels, lambda: operation(given, *arguments) or given)


def check_soft_cap(kernels, rows, size, cap):
    x = torch.randn(rows, size) * torch.logspace(-3, 2, size)
    x[0, :3] = torch.tensor([-6e4, 6e4, 0.0])  # a careless exponential overflows here
    x = x.to(activation_dtype(kernels))
    assert_close(*(run_in_place(b, b.soft_cap, x, cap) for b in both(kernels)))


def check_rotation(kernels, head_dim, **options):
    positions = [0, 1, 17, 8190, 8191, 8192, 131071, 1_048_575, 10_485_759, 2**24 + 1, 50_000_003]
    frequencies = 500000 ** -torch.linspace(0, 1, head_dim // 2)
    frequencies[-1] = 0  # a pair that is not rotated

    def outcome(backend):
        rope = Rope(frequencies.to(backend.device), **options)
        return run(backend, partial(backend.rotation, ints(positions, backend.device), rope))

    assert_close(*map(outcome, both(kernels)))


def check_rotate(kernels, rows, heads, head_dim):
    q, cos_sin = torch.randn(rows, heads, head_dim).to(activation_dtype(kernels)), torch.rand(rows, head_dim) * 2 - 1
    assert_close(*(run_in_place(b, b.rotate, q, cos_sin.to(b.device)) for b in both(kernels)))


def check_gated(kernels, activation, rows, size):
    """The gate and `up` have different row strides."""
    gate, up = (torch.randn(2, rows, size) * 3).to(activation_dtype(kernels))
    gate[0, :4] = torch.tensor([-200.0, 200.0, 0.0, -20.0])  # a careless exponential overflows here
    assert_close(*(run(b, partial(b.gated, place(gate, b.device), up.to(b.device), activation)) for b in both(kernels)))


def route(kernels, logits, top_k, shares, scales=None):
    router = Router(top_k, shares, None if scales is None else scales.to(kernels.device))
    given = place(logits, kernels.device)
    return [run(kernels, lambda part=part: kernels.route(given, router)[part]) for part in range(2)]


def check_route(kernels, rows, experts, top_k, shares, scaled=False, shape=lambda logits: logits * 3):
    logits = shape(torch.randn(rows, experts)).to(activation_dtype(kernels))
    scales = torch.rand(experts) + 0.5 if scaled else None
    (chosen, given), (expected, expected_given) = (route(b, logits, top_k, shares, scales) for b in both(kernels))
    torch.testing.assert_close(chosen, expected, rtol=0, atol=0)
    assert_close(given, expected_given)


def check_route_of_broken_logits(kernels):
    logits = torch.randn(7, 11)
    for row, value in enumerate((torch.nan, torch.inf, -torch.inf)):
        logits[2 * row], logits[2 * row + 1, ::2] = value, value
    logits = logits.to(activation_dtype(kernels))
    (chosen, shares), (expected, expected_shares) = (route(b, logits, 8, "softmax") for b in both(kernels))
    assert ((chosen >= 0) & (chosen < 11)).all(), chosen
    assert torch.equal(chosen[2:], expected[2:]), "only NaN leaves the order open"
    assert_close(shares[5:], expected_shares[5:])


def check_experts(
    kernels, rows, hidden, inner, experts, top_k, activation="silu", *, bias=False, on_input=False, among=None,
    broken_row=None,
):  # fmt: skip
    """Rows choose from `among`, or from all. The experts that no row chose are NaN, and so is `broken_row`."""
    among = torch.tensor(among or range(experts))
    chosen = among[torch.rand(rows, len(among)).argsort(1)[:, :top_k]].int()
    x, shares = torch.randn(rows, hidden).to(activation_dtype(kernels)), torch.rand(rows, top_k) * 1.5 / top_k
    if broken_row is not None:
        x[broken_row] = shares[broken_row] = torch.nan
    poison = torch.full((experts, 1), torch.nan).index_fill(0, chosen.flatten().long(), 0)

    def stack(outputs, inputs):
        matrices = torch.randn(experts, outputs, inputs).mul_(inputs**-0.5).add_(poison[:, None]).to(kernels.dtype)
        return matrices, (torch.randn(experts, outputs) / 2 + poison).to(kernels.dtype) if bias else None

    stacks = stack(2 * inner, hidden), stack(hidden, inner)

    def outcome(backend):
        packed = Experts(*(backend.pack(*parts) for parts in stacks), activation, on_input)
        given = place(x, backend.device), packed, chosen.to(backend.device), shares.to(backend.device)
        return run(backend, partial(backend.experts, *given))[torch.arange(rows) != (broken_row or rows)]

    assert_close(*map(outcome, both(kernels)))


@dataclass(frozen=True)
class Step:
    """One step of one attention layer. Each entry of `singles` and `chunks` has a seat of its own."""

    singles: tuple = ()  # (first position, rows), or None for a padding row
    chunks: tuple = ()  # (first position, rows)
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    page_size: int = 16
    window: int = 0
    chunk: int = 0
    sinks: bool = False
    sharpness: float = 1.0  # scales the scores
    apart: bool = False  # whether keys are allocated apart from the queries, and serve as the values too
    gap: int = 0  # elements between blocks, never touched
    shared: tuple = ()  # (entry, another entry, tokens): the first has the whole pages of that prefix from the second

    def first_seen(self, position):
        first = max(0, position - self.window + 1) if self.window else 0
        return max(first, position - position % self.chunk) if self.chunk else first


def check_attention(kernels, step):
    """Store each seat's history, then store and attend the step, in a cache where all that is unseen is NaN."""
    spans = [*step.singles, *step.chunks]
    runs = [(len(spans) - 1 - index, *span) if span else (-1, 0, 1) for index, span in enumerate(spans)]
    page, dim = step.page_size, step.head_dim
    starts = {seat: step.first_seen(first) // page * page for seat, first, _ in runs if seat >= 0}
    longest = max(first + rows for _, first, rows in runs)

    held = [
        (seat, index)
        for seat, first, rows in runs
        if seat >= 0
        for index in range(starts[seat] // page, (first + rows - 1) // page + 1)
    ]
    table = torch.zeros(len(spans), longest // page + 5, dtype=torch.int32)  # stale entries name block 0
    for (seat, index), block in zip(held, torch.randperm(len(held)) + 1, strict=True):
        table[seat, index] = block

    owned = dict(starts)
    for entry, source, tokens in step.shared:
        seat, lender = runs[entry][0], runs[source][0]
        first, end = starts[seat] // page, tokens // page
        assert starts[lender] <= starts[seat] and tokens <= min(runs[entry][1], runs[source][1])
        table[seat, first:end], owned[seat] = table[lender, first:end], max(starts[seat], end * page)
    history = [(seat, owned[seat], first - owned[seat]) for seat, first, _ in runs if first > owned.get(seat, 0)]

    dtype = activation_dtype(kernels)
    widths = [step.heads, step.kv_heads, step.kv_heads]
    past, now = (torch.randn(sum(run[2] for run in part), sum(widths), dim).to(dtype) for part in (history, runs))
    frequencies, sinks = 10000 ** -torch.linspace(0, 1, dim // 2), torch.randn(step.heads) * 2

    def outcome(backend):
        device = backend.device
        size = step.kv_heads * page * dim
        memory = torch.empty((len(held) + 1, 2 * size + step.gap), dtype=backend.dtype, device=device)
        arena = memory[:, : 2 * size].unflatten(1, (2, size)).fill_(torch.nan)
        cache = PagedKV(*backend.page_views(arena[:, 0], arena[:, 1], step.kv_heads, dim), table.to(device)[:, :-3])
        rope = Rope(frequencies.to(device))
        attend = Attend(step.sharpness * dim**-0.5, step.window, step.chunk, sinks.to(device) if step.sinks else None)

        def forward(qkv, batch, attends):
            q, k, v = qkv.split(widths, 1)
            if step.apart:
                k = v = backend.add(k.flatten(1), None).view(k.shape)
            backend.rope_and_store(q, k, v, backend.rotation(batch.positions, rope), cache, batch)
            return backend.attention(q, cache, batch, attend) if attends else q

        if history:
            run(backend, partial(forward, past.to(device, copy=True), make_batch([], history, device), False))
        qkv = now.to(device, copy=True)
        batch = make_batch(runs[: len(step.singles)], runs[len(step.singles) :], device)
        out = run(backend, partial(forward, qkv, batch, True))
        return out, qkv[:, : step.heads].cpu(), arena.isnan().sum(2).cpu(), batch.seats.cpu() >= 0

    (out, q, unwritten, real), (expected, expected_q, expected_unwritten, _) = map(outcome, both(kernels))
    assert_close(q[real], expected_q[real])
    assert torch.equal(unwritten, expected_unwritten), "tokens were stored in the wrong blocks"
    assert_close(out, expected, kernels.dtype)
    assert not out[~real].any(), "padding rows must give zeros"


MIXED = Step(singles=((37, 1), None, (0, 1), (14, 3)), chunks=((0, 19), (45, 22), (16, 1)))
FAR = Step(singles=((150, 1), (3, 1), (63, 2), None), chunks=((0, 45), (117, 40)))
# Two prefixes whose rows take turns. One branches again, and has a seat with drafts and one that ends where it does.
SHARED = Step(
    singles=((170, 1), (100, 1), None, (165, 3), (96, 1), (130, 1), (7, 1), (80, 1)),
    shared=((3, 0, 160), (4, 1, 96), (5, 0, 64), (7, 0, 80)),
)
STEPS = {
    "shared_prefixes": SHARED,
    "shared_prefixes_with_sinks_beside_a_chunk": replace(SHARED, sinks=True, chunks=((20, 9),)),
    "shared_prefixes_in_a_window": replace(SHARED, window=150, shared=((0, 3, 160), (4, 1, 96), (5, 7, 80))),
    "shared_prefixes_in_local_chunks": Step(singles=((190, 5), (185, 1), (180, 2)), chunk=96, shared=((1, 0, 176),)),
    "drafts": Step(singles=((300, 17), (30, 4)), heads=3, kv_heads=1),
    "drafts_in_a_window": Step(singles=((90, 16),), window=9),
    "single_rows": Step(singles=((0, 1), (15, 1), (16, 1), (17, 1), None, (100, 1), None)),
    "only_padding": Step(singles=(None, None)),
    "long_single_rows": Step(singles=((1100, 1), (5, 1)), heads=2, kv_heads=1),
    "many_single_rows": Step(singles=tuple((row * 3, 1) for row in range(18)), heads=2, kv_heads=1),
    "first_chunk": Step(chunks=((0, 150),)),
    "later_chunk": Step(chunks=((277, 83),), heads=2, kv_heads=1, head_dim=64),
    "mixed": MIXED,
    "no_grouping_and_keys_as_values": replace(MIXED, heads=3, kv_heads=3, head_dim=32, apart=True),
    "groups_of_three": replace(MIXED, heads=9, kv_heads=3, head_dim=64),
    "groups_of_twenty": replace(MIXED, heads=20, kv_heads=1),
    "head_size_80": replace(MIXED, head_dim=80),
    **{f"head_size_{size}": replace(MIXED, heads=2, kv_heads=1, head_dim=size) for size in (128, 256, 512)},
    "page_of_32": replace(FAR, page_size=32),
    "page_of_128": replace(FAR, page_size=128),
    "scores_that_overflow_exp": Step(singles=((70, 1),), chunks=((30, 20),), sharpness=40.0, head_dim=32),
    "window_of_one": replace(MIXED, window=1),
    "window_below_a_page": replace(FAR, window=5),
    "window_of_a_page": replace(FAR, window=16),
    "window_of_several_pages": replace(FAR, window=41),
    "long_window": Step(singles=((700, 1),), chunks=((650, 70),), heads=2, kv_heads=1, window=300),
    "local_chunk_below_a_page": replace(FAR, chunk=6),
    "local_chunk_of_several_pages": replace(FAR, chunk=40),
    "sinks": replace(MIXED, sinks=True),
    "sinks_in_a_window": replace(FAR, sinks=True, window=24),
    "sinks_on_long_single_rows": Step(singles=((600, 1), None), heads=2, kv_heads=1, sinks=True),
}

# Its last block lies past element 2**31. It takes 6 GiB of address space in 16 bits, so it is not among `CASES`.
HUGE_CACHE = Step(singles=((3, 1),), chunks=((2, 5),), gap=2**30)

CASES = {
    "embed": seeded(check_embed),
    "take_rows": seeded(check_take_rows),
    "linear_one_row": seeded(check_linear, 1, 576, 200),
    "linear_odd_sizes_with_bias": seeded(check_linear, 7, 37, 53, bias=True),
    "linear_many_rows": seeded(check_linear, 131, 320, 96, bias=True),
    "rms_norm": seeded(check_rms_norm, (5, 576)),
    "rms_norm_odd_size_with_residual": seeded(check_rms_norm, (3, 37), residual=True),
    "rms_norm_wide_with_residual": seeded(check_rms_norm, (2, 7168), residual=True),
    "rms_norm_of_each_head": seeded(check_rms_norm, (7, 3, 64)),
    "rms_norm_of_large_values": seeded(check_rms_norm, (2, 64), magnitude=3000.0),
    "rms_norm_of_zeros": seeded(check_rms_norm, (2, 64), magnitude=0.0),
    "gated_silu": seeded(check_gated, "silu", 3, 1536),
    "gated_gelu_tanh": seeded(check_gated, "gelu_tanh", 3, 2112),
    "gated_clamped_swiglu_odd_size": seeded(check_gated, ClampedSwiglu(1.702, 2.5), 5, 37),
    "add": seeded(check_add, 3, 2816, second=True),
    "add_odd_size_and_scale": seeded(check_add, 5, 37, second=True, scale=0.7),
    "add_nothing_and_scale": seeded(check_add, 2, 75, second=False, scale=53.0),
    "soft_cap": seeded(check_soft_cap, 3, 4099, 30.0),
    "rotation": seeded(check_rotation, 128),
    "rotation_odd_size_scaled_and_growing": seeded(check_rotation, 74, magnitude=1.35, growth=0.1, period=8192),
    "rotate": seeded(check_rotate, 3, 5, 256),
    "rotate_odd_size": seeded(check_rotate, 7, 3, 38),
    "route_softmax": seeded(check_route, 37, 32, 4, "softmax"),
    "route_sigmoid_of_one": seeded(check_route, 5, 16, 1, "sigmoid"),
    "route_128_scaled_experts": seeded(check_route, 9, 128, 8, "softmax", scaled=True),
    "route_to_all_of_an_odd_number": seeded(check_route, 3, 7, 7, "sigmoid", scaled=True),
    "route_ties": seeded(check_route, 8, 37, 19, "softmax", shape=torch.round),
    "route_logits_that_overflow_exp": seeded(check_route, 4, 6, 3, "softmax", shape=lambda logits: logits * 2 - 300),
    "route_broken_logits": seeded(check_route_of_broken_logits),
    "experts_one_row": seeded(check_experts, 1, 272, 72, 8, 3),
    "experts_odd_sizes_with_biases": seeded(check_experts, 7, 37, 53, 5, 3, ClampedSwiglu(1.702, 1.0), bias=True),
    "experts_128_mostly_idle": seeded(check_experts, 9, 32, 24, 128, 8, "gelu_tanh", among=range(7, 128, 12)),
    "experts_shares_on_the_input": seeded(check_experts, 21, 48, 40, 4, 1, on_input=True, bias=True),
    "experts_many_rows": seeded(check_experts, 171, 136, 72, 2, 2, bias=True),
    "experts_all_rows_on_one": seeded(check_experts, 300, 32, 16, 4, 1, among=[2]),
    "experts_keep_a_broken_row_to_itself": seeded(check_experts, 6, 40, 24, 3, 2, broken_row=2),
    **{f"attention_{name}": seeded(check_attention, step) for name, step in STEPS.items()},
    **LATENT_CASES,
    **LOGIT_CASES,
}
