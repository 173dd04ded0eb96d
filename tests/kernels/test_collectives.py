"""Collectives among three ranks on Gloo, run at once and from a recorded pass."""

import pytest
import torch

from kvferry_kernels.cpu import CpuKernels
from kvferry_kernels.reference import ReferenceKernels
from tests.thread_ranks import on_each_rank

RANK_ROWS = (2, 1, 4)


def kernels_on(ranks, backend=CpuKernels):
    kernels = backend(torch.device("cpu"), torch.float32)
    kernels.ranks = ranks
    return kernels


@pytest.mark.parametrize("backend", [CpuKernels, ReferenceKernels])
def test_a_captured_pass_exchanges_what_its_inputs_hold_at_each_replay(backend):
    def work(ranks):
        kernels, x = kernels_on(ranks, backend), torch.zeros(RANK_ROWS[ranks.rank], 8)

        def forward():
            gathered = kernels.gather_rows(kernels.add(x, None)[:, 1:6], RANK_ROWS)
            kernels.all_reduce(gathered[:, :2])
            wide = kernels.gather_columns(kernels.add(gathered, None, ranks.rank + 1))
            return kernels.scatter_rows(wide[:, 1:], RANK_ROWS)

        replay = kernels.capture(forward)
        for _ in range(2):
            x.copy_(torch.randint(100, x.shape))
            own = x[:, 1:6] * torch.tensor([3, 3, 1, 1, 1])
            assert torch.equal(replay(), 3 * torch.cat((own, 2 * own, 3 * own), 1)[:, 1:])
        assert torch.equal(forward(), replay())

    on_each_rank(3, work)


def test_collectives_do_not_keep_a_cpu_pass_from_reusing_its_buffers():
    def work(ranks):
        kernels, addresses = kernels_on(ranks), set()

        def forward():
            x = torch.ones(RANK_ROWS[ranks.rank], 16)
            for _ in range(10):
                gathered = kernels.gather_rows(x, RANK_ROWS)
                kernels.all_reduce(gathered)
                x = kernels.add(kernels.scatter_rows(gathered, RANK_ROWS), None, 1 / 9)
                addresses.update((gathered.data_ptr(), x.data_ptr()))
            return x

        torch.testing.assert_close(kernels.run(forward), torch.ones(RANK_ROWS[ranks.rank], 16))
        assert len(addresses) <= 6

    on_each_rank(3, work)
