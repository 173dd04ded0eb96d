"""What the CPU's latent and sparse attention promise beyond the shared cases."""

import random
from functools import partial

import pytest
import torch

from kvferry_kernels.cpu import selection
from kvferry_kernels.interface import Grouping, Latents, PagedRows, Router
from tests.kernels.comparing import CPU, ints, make_batch
from tests.kernels.latent_cases import LatentStep, Paging, check_latent_attention, check_select
from tests.kernels.test_cpu import kernels_for


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return kernels_for(torch.float32)


@pytest.mark.parametrize("seed", range(20))
def test_selection_and_attention_take_any_step_on_any_number_of_cores(kernels, monkeypatch, seed):
    choose = random.Random(seed)
    monkeypatch.setattr(kernels, "cores", choose.choice([1, 2, 7, 64]))
    monkeypatch.setattr(selection, "_WAVE_SCORES", choose.choice([1, 3000, 1 << 20]))
    step = LatentStep(
        singles=tuple((choose.randint(0, 600), choose.randint(1, 2)) for _ in range(choose.randint(1, 2))),
        chunks=tuple((choose.randint(0, 300), choose.randint(1, 12)) for _ in range(choose.randint(0, 2))),
        heads=choose.choice([1, 5, 16, 50, 130]),
        size=choose.choice([1, 8, 40, 64]),
        rotary=choose.choice([2, 16, 22]),
        page_size=choose.choice([16, 48, 256]),
        top_k=choose.choice([1, 7, 72, 200]),
        spread=choose.choice([1, 5]),
    )
    check_select(kernels, step)
    check_latent_attention(kernels, step)


class SparseLayer:
    """One seat with a context of 400 tokens, and queries for each of them."""

    def __init__(self, kernels):
        paging = Paging(LatentStep(chunks=((0, 400),)))
        self.kernels, self.keys = kernels, paging.store(kernels, torch.randn(400, 24), scanned=True)
        self.cache = Latents(*(paging.store(kernels, torch.randn(400, size)) for size in (32, 8)))
        self.queries = [torch.randn(400, *shape) for shape in ((9, 24), (9,), (70, 32), (70, 8))]

    def __call__(self, rows, batch):
        index_q, weights, q, q_rotary = (part[rows] for part in self.queries)
        selected = self.kernels.select(index_q, weights, self.keys, batch, 90)
        return selected, self.kernels.latent_attention(q, q_rotary, self.cache, batch, 0.2, selected)


def test_a_row_selects_and_attends_alike_in_any_batch_on_any_number_of_cores(kernels, monkeypatch):
    layer = SparseLayer(kernels)
    whole = layer(slice(None), make_batch([], [(0, 0, 400)], CPU))
    for cores, position in enumerate(range(0, 400, 33), 1):
        monkeypatch.setattr(kernels, "cores", cores)
        row = slice(position, position + 1)
        alone = layer(row, make_batch([(0, position, 1)], [], CPU))
        assert all(torch.equal(part, every[row]) for part, every in zip(alone, whole, strict=True))


def test_one_recording_serves_every_context(kernels):
    layer, batch = SparseLayer(kernels), make_batch([(-1, 0, 1)], [], CPU)
    replay = kernels.capture(lambda: layer(slice(1), batch)[1])
    for seat, position in ((0, 399), (0, 89), (-1, 0), (0, 90), (0, 3)):
        batch.seats[0], batch.positions[0] = seat, position
        assert torch.equal(replay(), layer(slice(1), batch)[1])


def test_a_long_chunk_under_a_wide_table_takes_bounded_scratch_memory(kernels):
    keys = PagedRows(kernels.row_view(torch.zeros(1, 16 * 8), 8, scanned=True), torch.zeros(1, 10_240).int())
    given = torch.ones(2048, 2, 8), torch.ones(2048, 2), keys, make_batch([], [(0, 0, 2048)], CPU)
    before = len(kernels._scratch.pages)
    assert kernels.run(partial(kernels.select, *given, 4))[-1].tolist() == [0, 1, 2, 3]
    assert len(kernels._scratch.pages) - before <= 10  # of 2 MiB, where all the scores at once would take 640


def test_tensors_that_a_latent_routine_would_misread_are_refused(kernels):
    q, batch = torch.ones(1, 2, 8), make_batch([(0, 0, 1)], [], CPU)
    plain, scanned = (PagedRows(kernels.row_view(torch.zeros(1, 128), 8, scanned=s), ints([[0]])) for s in (0, 1))
    for message, operation, *arguments in (
        ("and be scanned", kernels.select, q, torch.ones(1, 2), plain, batch, 4),
        ("and a weight", kernels.select, q, torch.ones(1, 3), scanned, batch, 4),
        ("not be scanned", kernels.latent_attention, q, q, Latents(scanned, plain), batch, 1.0),
        ("rotary keys of 8", kernels.latent_attention, q, torch.ones(1, 2, 4), Latents(plain, plain), batch, 1.0),
        ("a selection of shape", kernels.latent_attention, q, q, Latents(plain, plain), batch, 1.0, ints([[0], [0]])),
        ("rows of 8, not 9", kernels.store_rows, torch.ones(1, 9), plain, batch),
        ("multiple of 16, not 8", partial(kernels.row_view, scanned=True), torch.zeros(1, 64), 8),
        ("does not take 2 heads", kernels.linear_heads, q, kernels.pack(torch.ones(3, 4, 8))),
        ("heads of 8", kernels.rotate, q, torch.ones(1, 10)),
        ("rows of 8", kernels.layer_norm, q[0], torch.ones(8), torch.ones(4), 1e-6),
        ("a place each", kernels.put_rows, ints([[1, 2]]), ints([[0]]), ints([0])),
        ("3 equal groups", kernels.route, q[0], Router(2, "sigmoid", None, Grouping(3, 1, torch.ones(8), True))),
    ):
        with pytest.raises(ValueError, match=message):
            operation(*arguments)
