"""The processes that run one model together, each on a device of its own."""

from __future__ import annotations

from dataclasses import dataclass

from torch.distributed import ProcessGroup


@dataclass(frozen=True, slots=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: ProcessGroup | None = None  # NCCL on GPUs and Gloo on CPUs; None for a rank that is alone
    dp_attention: bool = False  # each rank has requests of its own, and only the feed-forward layers are divided

    @property
    def divide_attention(self) -> bool:
        """Whether all ranks run the same rows, each with some of the heads and some of the vocabulary."""
        return self.size > 1 and not self.dp_attention

    def heads(self, count: int) -> range:
        """This rank's share of so many heads. With fewer heads than ranks, neighbours hold the same one."""
        if self.dp_attention:
            return range(count)
        first = self.rank * count // self.size
        return range(first, first + max(count // self.size, 1))


ALONE = Ranks()
