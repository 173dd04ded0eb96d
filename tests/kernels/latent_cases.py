"""The comparisons of `cases.py` for what DeepSeek adds: latent and sparse attention, and the operations around them."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from kvferry_kernels.interface import Grouping, Latents, PagedRows, Router
from kvferry_kernels.reference import ReferenceKernels
from tests.kernels.comparing import CPU, activation_dtype, assert_close, both, ints, make_batch, place, run, seeded


def check_put_rows(kernels, size):
    """Both sides are slices of wider tensors."""
    x, places = torch.randint(-1, 2**31 - 1, (5, size + 3), dtype=torch.int32), [6, -1, 0, 3, -1]

    def outcome(backend):
        out = torch.full((7, 3, size), -7, dtype=torch.int32, device=backend.device)
        given = x.to(backend.device)[:, :size], out[:, 1], ints(places, backend.device)
        return run(backend, lambda: backend.put_rows(*given) or out)

    assert torch.equal(*map(outcome, both(kernels)))


def check_wide_linear(kernels, rows, inputs, outputs):
    """Whole numbers, whose sums 16 bits cannot hold."""
    x, matrix = (torch.randint(-30, 31, (count, inputs)).float() for count in (rows, outputs))
    given = place(x.to(activation_dtype(kernels)), kernels.device)
    actual = run(kernels, partial(kernels.wide_linear, given, kernels.pack(matrix)))
    torch.testing.assert_close(actual, x @ matrix.T, rtol=0, atol=0)


def check_linear_heads(kernels, rows, heads, inputs, outputs):
    x = torch.randn(rows, heads, inputs).to(activation_dtype(kernels))
    stack = (torch.randn(heads, outputs, inputs) * inputs**-0.5).to(kernels.dtype)
    reference = ReferenceKernels(CPU, torch.float32)
    expected = reference.linear_heads(x.float(), reference.pack(stack)).to(x.dtype)
    given, weight = place(x, kernels.device), kernels.pack(stack)
    actual = run(kernels, lambda: kernels.linear_heads(given, weight).view(rows, heads * outputs))
    assert_close(actual, expected.flatten(1))


def check_layer_norm(kernels, rows, size, mean=0.0):
    x, (weight, bias) = (torch.randn(rows, size) + mean).to(activation_dtype(kernels)), torch.randn(2, size)

    def outcome(backend):
        given = place(x, backend.device), weight.to(backend.device), bias.to(backend.device)
        return run(backend, partial(backend.layer_norm, *given, 1e-6))

    assert_close(*map(outcome, both(kernels)))


def check_partial_rotate(kernels, rows, heads, head_dim, turned):
    q, cos_sin = torch.randn(rows, heads, head_dim).to(activation_dtype(kernels)), torch.rand(rows, turned) * 2 - 1

    def outcome(backend):
        given, angles = place(q, backend.device), cos_sin.to(backend.device)
        return run(backend, lambda: backend.rotate(given, angles) or given)

    actual, expected = map(outcome, both(kernels))
    assert_close(actual, expected)
    assert torch.equal(actual[..., turned:], q[..., turned:])


def grouped_route(kernels, logits, top_k, groups, top_groups, bias, normalize=True):
    grouping = Grouping(groups, top_groups, bias.to(kernels.device), normalize)
    router = Router(top_k, "sigmoid", torch.linspace(2, 3, len(bias), device=kernels.device), grouping)
    given = place(logits, kernels.device)
    return [run(kernels, lambda part=part: kernels.route(given, router)[part]) for part in range(2)]


def check_grouped_route(kernels, rows, experts, top_k, groups, top_groups, normalize=True, ties=False, offset=0.0):
    """Logits are float32, as from `wide_linear`. An `offset` can make every rank negative."""
    logits, bias = torch.randn(rows, experts) * 2, torch.randn(experts) * 0.3 + offset
    if ties:
        logits, bias = torch.zeros(rows, experts).bernoulli_(0.2) * 40, (bias * 2).round() / 2
    settings = top_k, groups, top_groups, bias, normalize
    (chosen, shares), (expected, expected_shares) = (grouped_route(b, logits, *settings) for b in both(kernels))
    torch.testing.assert_close(chosen, expected, rtol=0, atol=0)
    assert_close(shares, expected_shares)


def check_grouped_route_of_broken_logits(kernels):
    logits, bias = torch.randn(7, 12), torch.randn(12) * 0.3
    for row, value in enumerate((torch.nan, torch.inf, -torch.inf)):
        logits[2 * row], logits[2 * row + 1, ::2] = value, value
    (chosen, shares), (expected, expected_shares) = (grouped_route(b, logits, 4, 3, 2, bias) for b in both(kernels))
    assert ((chosen >= 0) & (chosen < 12)).all(), chosen
    assert torch.equal(chosen[2:], expected[2:]), "only NaN leaves the order open"
    assert_close(shares[2:], expected_shares[2:])


@dataclass(frozen=True)
class LatentStep:
    """One step of one layer. Each entry of `singles` and `chunks` has a seat of its own."""

    singles: tuple = ()  # (first position, rows), or None for a padding row
    chunks: tuple = ()  # (first position, rows)
    heads: int = 4
    size: int = 32  # of the latent, or of an index key
    rotary: int = 16
    page_size: int = 16
    top_k: int = 0  # 0 attends to everything
    sharpness: float = 1.0  # scales attention's scores
    spread: int = 9  # the largest number in an index query or key; a small one makes many ties


class Paging:
    """Scatters the pages of a step's seats over blocks, in which all that is not stored is NaN."""

    def __init__(self, step):
        spans, self.page_size, self.singles = [*step.singles, *step.chunks], step.page_size, len(step.singles)
        self.runs = [(len(spans) - 1 - index, *span) if span else (-1, 0, 1) for index, span in enumerate(spans)]
        self.contexts = [(seat, 0, first + rows) if seat >= 0 else (-1, 0, 1) for seat, first, rows in self.runs]
        self.rows, self.tokens = (sum(run[2] for run in runs) for runs in (self.runs, self.contexts))
        held = [
            (seat, page) for seat, _, end in self.contexts if seat >= 0 for page in range(-(-end // step.page_size))
        ]
        self.blocks, longest = len(held) + 1, max(end for _, _, end in self.contexts)
        self.table = torch.zeros(len(spans), longest // step.page_size + 5, dtype=torch.int32)  # stale: block 0
        for (seat, page), block in zip(held, torch.randperm(len(held)) + 1, strict=True):
            self.table[seat, page] = block

    def batch(self, device):
        return make_batch(self.runs[: self.singles], self.runs[self.singles :], device)

    def store(self, backend, x, scanned=False):
        """A cache that holds `x`, which has a row for each token of each context."""
        device, size = backend.device, x.shape[1]
        memory = torch.full((self.blocks, self.page_size * size + 64), torch.nan, dtype=backend.dtype, device=device)
        cache = PagedRows(backend.row_view(memory[:, 32:-32], size, scanned=scanned), self.table.to(device)[:, :-3])
        given, batch = place(x, device), make_batch(self.contexts, [], device)
        run(backend, lambda: backend.store_rows(given, cache, batch) or given)
        assert memory[:, :32].isnan().all() and memory[:, -32:].isnan().all(), "tokens were stored outside their pages"
        return cache


def check_store_rows(kernels, step, scanned):
    paging = Paging(step)
    x = torch.randn(paging.tokens, step.size).to(activation_dtype(kernels))
    actual, expected = (paging.store(backend, x, scanned).rows.cpu() for backend in both(kernels))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_select(kernels, step, broken=None):
    """Whole numbers make every score exact, so ties are real. With `broken`, some keys and weights have that value."""
    paging, dtype = Paging(step), activation_dtype(kernels)
    shapes = (paging.rows, step.heads, step.size), (paging.tokens, step.size), (paging.rows, step.heads)
    q, keys, weights = (torch.randint(-step.spread, step.spread + 1, shape).float() for shape in shapes)
    if broken is not None:
        keys[::3, 0] = weights[::4, 0] = broken

    def outcome(backend):
        given = place(q.to(dtype), backend.device), place(weights / 64, backend.device)
        cache = paging.store(backend, keys.to(dtype), scanned=True)
        return run(backend, partial(backend.select, *given, cache, paging.batch(backend.device), step.top_k))

    actual, expected = map(outcome, both(kernels))
    if broken is None:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert torch.equal(actual == -1, expected == -1) and actual.min() >= -1
    assert (actual <= paging.batch(CPU).positions[:, None]).all(), "a row selected what it cannot see"
    assert ((actual.diff() > 0) | (actual[:, 1:] == -1)).all(), "positions must ascend"


def check_latent_attention(kernels, step):
    """With a `top_k`, rows select at random, and the tokens that none selected are NaN."""
    paging, dtype = Paging(step), activation_dtype(kernels)
    queries = [torch.randn(paging.rows, step.heads, size).to(dtype) for size in (step.size, step.rotary)]
    stored = torch.randn(paging.tokens, step.size + step.rotary).to(dtype)
    seats, positions, selected = paging.batch(CPU).seats, paging.batch(CPU).positions, None
    if step.top_k:
        selected = torch.full((paging.rows, step.top_k), -1, dtype=torch.int32)
        for row in (seats >= 0).nonzero().flatten():
            picked = torch.randperm(positions[row] + 1)[: step.top_k].sort().values
            selected[row, : len(picked)] = picked
        for (seat, _, end), context in zip(paging.contexts, stored.split([c[2] for c in paging.contexts]), strict=True):
            context[~torch.isin(torch.arange(end), selected[seats == seat])] = torch.nan

    def outcome(backend):
        device, scale = backend.device, step.sharpness * (step.size + step.rotary) ** -0.5
        cache = Latents(*(paging.store(backend, part) for part in stored.split([step.size, step.rotary], 1)))
        given = *(place(q, device) for q in queries), cache, paging.batch(device), scale
        return run(backend, partial(backend.latent_attention, *given, selected.to(device) if step.top_k else None))

    actual, expected = map(outcome, both(kernels))
    assert_close(actual, expected, kernels.dtype)
    assert not actual[seats < 0].any(), "padding rows must give zeros"


MIXED = LatentStep(singles=((37, 1), None, (0, 1), (14, 3)), chunks=((0, 19), (45, 6), (16, 1)))
SMALL = LatentStep(singles=((70, 1), None), chunks=((30, 3),))
ODD = replace(SMALL, heads=3, size=21, rotary=6)
LONG = LatentStep(singles=((1100, 1), (5, 1)))

ATTENTION_STEPS = {
    "mixed": MIXED,
    "only_padding": LatentStep(singles=(None, None)),
    "long_single_rows": LONG,
    "odd_sizes": ODD,
    "many_heads": replace(SMALL, heads=70),
    "real_sizes": LatentStep(singles=((40, 1),), chunks=((17, 2),), heads=128, size=512, rotary=64),
    "page_of_64": replace(SMALL, page_size=64),
    "scores_that_overflow_exp": LatentStep(singles=((250, 1),), chunks=((30, 3),), sharpness=40.0),
    "sparse_mixed": replace(MIXED, top_k=8),
    "sparse_odd_sizes": replace(ODD, top_k=37),
    "sparse_long_single_rows": replace(LONG, top_k=300),
    "sparse_real_sizes": LatentStep(singles=((90, 1),), heads=128, size=512, rotary=64, top_k=32),
}
SELECT_STEPS = {
    "mixed": replace(MIXED, top_k=16),
    "one_of_odd_sizes": replace(ODD, top_k=1),
    "ties": replace(SMALL, heads=2, size=4, top_k=23, spread=1),
    "all_equal": replace(SMALL, top_k=31, spread=0),
    "more_than_the_table_holds": replace(SMALL, top_k=2048),
    "long_single_rows": replace(LONG, top_k=300),
    "page_of_64": replace(SMALL, page_size=64, top_k=8),
    "real_sizes": LatentStep(singles=((2200, 1),), heads=64, size=128, top_k=2048, spread=3),
}

LATENT_CASES = {
    "put_rows": seeded(check_put_rows, 2048),
    "put_rows_odd_size": seeded(check_put_rows, 3),
    "linear_wide": seeded(check_wide_linear, 5, 72, 37),
    "linear_heads_one_row": seeded(check_linear_heads, 1, 4, 128, 512),
    "linear_heads_odd_sizes": seeded(check_linear_heads, 7, 3, 21, 37),
    "linear_heads_many_rows": seeded(check_linear_heads, 131, 2, 80, 32),
    "layer_norm": seeded(check_layer_norm, 5, 128),
    "layer_norm_odd_size_far_from_zero": seeded(check_layer_norm, 3, 37, mean=50.0),
    "rotate_half_of_each_head": seeded(check_partial_rotate, 3, 5, 128, 64),
    "rotate_part_of_an_odd_size": seeded(check_partial_rotate, 7, 1, 21, 6),
    "route_grouped": seeded(check_grouped_route, 9, 256, 8, 8, 4),
    "route_grouped_odd_sizes_below_zero": seeded(check_grouped_route, 7, 15, 6, 5, 2, normalize=False, offset=-3.0),
    "route_grouped_in_one_group": seeded(check_grouped_route, 3, 6, 2, 1, 1),
    "route_grouped_ties": seeded(check_grouped_route, 12, 24, 5, 6, 3, ties=True),
    "route_grouped_broken_logits": seeded(check_grouped_route_of_broken_logits),
    "store_rows": seeded(check_store_rows, replace(SMALL, size=512), scanned=False),
    "store_rows_scanned_odd_size": seeded(check_store_rows, ODD, scanned=True),
    **{f"select_{name}": seeded(check_select, step) for name, step in SELECT_STEPS.items()},
    "select_among_nan": seeded(check_select, replace(SMALL, top_k=31), broken=torch.nan),
    "select_among_infinities": seeded(check_select, replace(SMALL, top_k=31), broken=torch.inf),
    **{f"attention_latent_{name}": seeded(check_latent_attention, step) for name, step in ATTENTION_STEPS.items()},
}
