"""The bookkeeping around CUDA graphs, on a stand-in for `torch.cuda`. Real graphs are checked by the GPU check."""

import weakref
from unittest.mock import MagicMock, create_autospec, patch

import torch


def capture_three_sizes():
    from kvferry_kernels.triton.graphs import GraphPool

    cuda = MagicMock(graph=create_autospec(torch.cuda.graph))
    recordings_begun, inputs = [], [torch.rand(rows, 5) for rows in (4, 2, 6)]
    expected, alive = [x * 2 for x in inputs], list(map(weakref.ref, inputs))

    def forward(x):
        return lambda: recordings_begun.append(cuda.graph.call_count) or x * 2

    with patch.object(torch, "cuda", cuda):
        pool, results = GraphPool(torch.device("cuda")), []
        for wanted in expected:
            results.append(pool.capture(forward(inputs.pop(0)))())
            assert torch.equal(results[-1], wanted)

    assert recordings_begun == [0, 1, 1, 2, 2, 3], "each pass runs once before it is recorded, and never on replay"
    assert cuda.CUDAGraph().replay.call_count == 3
    assert (cuda.graph_pool_handle.call_count, cuda.Stream.call_count) == (1, 1)
    assert results[0].data_ptr() == results[1].data_ptr() != results[2].data_ptr()
    assert all(tensor() is not None for tensor in alive)


def test_graphs_share_a_pool_and_a_result_and_keep_their_inputs_alive(interpreter):
    interpreter(capture_three_sizes)
