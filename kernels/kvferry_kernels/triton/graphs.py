"""CUDA graphs that share their memory, so only one may run at a time. Captured largest first, the rest cost little."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    result: Tensor
    forward: Callable[[], Tensor]  # a graph holds bare addresses; this keeps the tensors behind them alive

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


class GraphPool:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # memory is reused only among graphs captured on one stream
        self._captured: list[_Replay] = []  # PyTorch cannot capture into a pool whose last graph has been freed

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Run `forward` once, then record it. This waits for the device; a replay does not."""
        with torch.cuda.device(self._device):
            # Compiling kernels and allocating cuBLAS's workspace for this stream cannot happen while recording.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                forward()
            torch.cuda.current_stream().wait_stream(self._stream)

            graph = torch.cuda.CUDAGraph()
            # "thread_local" lets other threads go on copying pages meanwhile.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                result = self._keep(forward())
        self._captured.append(_Replay(graph, result, forward))
        return self._captured[-1]

    def _keep(self, result: Tensor) -> Tensor:
        """Move a result into the first graph's, if it fits. Logits kept for every size would take about a gigabyte."""
        shared = self._captured[0].result if self._captured else None
        if shared is None or (shared.dtype, shared[: len(result)].shape) != (result.dtype, result.shape):
            return result
        return shared[: len(result)].copy_(result)
