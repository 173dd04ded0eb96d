"""Single rows that share pages, in every way that could mislead a kernel which looks for them. It needs no pytest."""

from dataclasses import replace
from functools import partial

import torch

from kvferry_kernels.interface import Attend, PagedKV
from tests.kernels.comparing import assert_close, both, make_batch, run, seeded

PAGE, DIM = 16, 16


def check_sharing(kernels, runs, shared, heads=4, window=0, chunk=0):
    """A run is (seat, first position, rows). `shared[seat]` lists the pages that it has in common with seat 0."""
    lengths = {seat: first + rows for seat, first, rows in runs if seat >= 0}
    seats, pages = max(lengths) + 1, max(lengths.values()) // PAGE + 1
    table = torch.randperm(seats * pages).view(seats, pages).int()
    for seat, indices in shared.items():
        table[seat, list(indices)] = table[0, list(indices)]
    memory = torch.full((2, seats * pages, PAGE, DIM), torch.nan)
    for seat, length in lengths.items():
        position = torch.arange(length)
        memory[:, table[seat, position // PAGE], position % PAGE] = torch.randn(2, length, DIM)
    q = torch.randn(sum(rows for _, _, rows in runs), heads, DIM)
    attend = Attend(0.7, window, chunk, torch.randn(heads))

    def outcome(backend):
        device = backend.device
        keys, values = memory.flatten(2).to(device, backend.dtype)
        cache = PagedKV(*backend.page_views(keys, values, 1, DIM), table.to(device))
        given = q.to(device, backend.dtype), cache, make_batch(runs, [], device)
        return run(backend, partial(backend.attention, *given, replace(attend, sinks=attend.sinks.to(device))))

    assert_close(*map(outcome, both(kernels)), kernels.dtype)


PADDING = (-1, 0, 1)
# Seat 2 parts from the others within a split, and seat 3 differs in one page at the start of one.
_SEATS = [(0, 1040, 1), PADDING, (1, 1030, 2), (2, 1100, 1), (3, 1025, 1), (4, 1024, 1), (5, 7, 1)]
_PREFIXES = {1: range(64), 2: range(40), 3: [page for page in range(64) if page != 32], 4: range(64)}
SHARING_CASES = {
    "drafts across the end of a split": seeded(check_sharing, [(1, 3, 1), (0, 508, 7), PADDING], {}, heads=3),
    "drafts across the end of a band": seeded(check_sharing, [(1, 0, 29), (0, 20, 6)], {}, heads=1),
    "drafts whose windows leave a split": seeded(check_sharing, [(0, 513, 7)], {}, window=5),
    "drafts across a local chunk": seeded(check_sharing, [(0, 517, 6)], {}, chunk=40),
    "common prefixes": seeded(check_sharing, _SEATS, _PREFIXES),
    "common prefixes in a window": seeded(check_sharing, _SEATS[:4], {1: range(64)}, window=600),
}
