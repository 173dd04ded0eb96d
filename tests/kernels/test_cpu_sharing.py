"""Single rows that have pages in common read them once, and get the results that they would get alone."""

import random

import pytest
import torch

from kvferry_kernels.cpu import CpuKernels, sharing
from kvferry_kernels.cpu.pages import pages_of
from kvferry_kernels.interface import Attend, PagedKV
from kvferry_kernels.reference import ReferenceKernels
from tests.kernels.comparing import CPU, assert_close, make_batch
from tests.kernels.test_cpu import kernels_for

PAGE, PAGES, SEATS = 16, 24, 20


def cache_of(kernels, kv_heads=1):
    memory = torch.randn(2, SEATS * PAGES, kv_heads * PAGE * 16).to(kernels.kv_dtype)
    table = torch.arange(SEATS * PAGES, dtype=torch.int32).view(SEATS, PAGES)
    return PagedKV(*kernels.page_views(*memory, kv_heads, 16), table)


def branch(choose, table):
    """Give most seats a prefix of an earlier one, so that the tables form trees."""
    table[:] = torch.randperm(table.numel()).view(table.shape)
    for seat in range(1, SEATS):
        pages = choose.choice([0, 1, 4, 4, 9, 17, PAGES])
        table[seat, :pages] = table[choose.randrange(seat), :pages]


def random_rows(choose, rows):
    runs = []
    while rows:
        size = min(rows, choose.choice([1, 1, 1, 2, 16]))
        runs.append((choose.randrange(-1, SEATS), choose.randrange(PAGE * PAGES - size), size))
        rows -= size
    return runs


@pytest.mark.parametrize("seed", range(24))
def test_one_recording_serves_any_tree_of_prefixes_on_any_number_of_cores(monkeypatch, seed):
    choose, kernels = random.Random(seed), kernels_for(torch.float32)
    torch.manual_seed(seed)
    monkeypatch.setattr(kernels, "cores", choose.choice([1, 2, 7, 64]))
    rows, kv_heads = choose.choice([2, 17, 50]), choose.randint(1, 2)
    q, cache = torch.randn(rows, kv_heads * choose.choice([1, 3, 20]), 16), cache_of(kernels, kv_heads)
    other = PagedKV(cache.keys, cache.values, cache.table.clone())
    sinks, batch = torch.randn(q.shape[1]), make_batch(random_rows(choose, rows), [], CPU)
    layers = [
        (cache, Attend(0.25)),
        (cache, Attend(0.25, window=choose.choice([9, 200]))),
        (cache, Attend(0.25, chunk=choose.choice([100, 128]))),
        (other, Attend(0.25)),
        (cache, Attend(0.5, sinks=sinks)),
    ]

    def forward(backend):
        total = None
        for pages, attend in layers:
            total = backend.add(backend.attention(q, pages, batch, attend), total)
        return total

    replay = kernels.capture(lambda: forward(kernels))
    for _ in range(2):
        branch(choose, cache.table)
        branch(choose, other.table)
        step = make_batch(random_rows(choose, rows), [], CPU)
        batch.seats[:], batch.positions[:] = step.seats, step.positions
        assert_close(replay(), forward(ReferenceKernels(CPU, torch.float32)))


def test_an_fp8_cache_is_shared_alike():
    choose, options = random.Random(0), {"dtype": torch.float32, "kv_dtype": torch.float8_e4m3fn}
    torch.manual_seed(0)
    backends = CpuKernels(CPU, **options), ReferenceKernels(CPU, **options)
    q, cache, batch = torch.randn(50, 3, 16), cache_of(backends[0]), make_batch(random_rows(choose, 50), [], CPU)
    branch(choose, cache.table)
    assert_close(*(backend.attention(q, cache, batch, Attend(0.25)) for backend in backends))


def planned(runs, cache):
    """The tokens that one KV head reads, and the sizes of the bundles."""
    batch = make_batch(runs, [], CPU)
    given = sharing.Sight(batch.positions, batch.seats, 0, 0), pages_of(cache), batch.single_rows, 32, 1
    plan = kernels_for(torch.float32)._do(sharing.plan_rows, *given)
    members = plan.members.view(-1, sharing.MEMBER_WORDS)[:-1]
    sizes = plan.jobs.view(-1, sharing.JOB_WORDS)[:, sharing.SIZE]
    return (members[:, sharing.END] - members[:, sharing.COMMON]).sum(), sizes[sizes > 0].tolist()


def test_each_prefix_is_read_once_whatever_the_order_of_its_rows():
    cache = cache_of(kernels_for(torch.float32))
    runs = [(seat, 329, 1) for seat in random.Random(0).sample(range(16), 16)]
    assert planned(runs, cache) == (16 * 330, [1] * 16)
    cache.table[:, :20] = cache.table[torch.arange(SEATS) % 4, :20]
    assert planned(runs, cache) == (4 * 320 + 16 * 10, [4] * 4)


def test_the_rows_of_one_seat_read_its_context_once():
    assert planned([(3, 300, 16), (1, 9, 2)], cache_of(kernels_for(torch.float32))) == (316 + 11, [2, 16])


def test_layers_with_one_table_and_reach_have_one_plan():
    kernels = kernels_for(torch.float32)
    q, cache, batch = torch.randn(1, 1, 16), cache_of(kernels), make_batch([(0, 5, 1)], [], CPU)

    def forward():
        results = [kernels.attention(q, cache, batch, Attend(1.0, window)) for window in (0, 4, 0, 4)]
        assert len(kernels._recording.plans) == 2
        return results[0]

    kernels.run(forward)
