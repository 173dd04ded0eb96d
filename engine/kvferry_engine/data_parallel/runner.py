"""Runs a rank's steps in the form that all ranks have agreed on."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from torch.nn.functional import pad

from kvferry_engine.data_parallel.lockstep import Lockstep
from kvferry_engine.data_parallel.plan import Shape, plan_step
from kvferry_engine.passes import Passes
from kvferry_engine.runner import Inputs, Runner
from kvferry_engine.sampling.sampler import Result
from kvferry_engine.step import Step


class LockstepRunner(Runner):
    """Warming up needs no agreement, since every rank then runs the same rows."""

    def __init__(self, lockstep: Lockstep, passes: Passes, step_tokens: int) -> None:
        super().__init__(passes, step_tokens)
        self._lockstep = lockstep

    def _launching(self, step: Step, inputs: Inputs) -> Callable[[], Callable[[], Result]]:
        work, context = inputs.work, max((end for _, _, end, _ in step.spans), default=0)
        whole = bool(inputs.scorings or inputs.takes)
        shape = Shape(work.rows.shape[1], len(work.sampled_rows), work.replayed, whole, context)
        return partial(self._launch_together, inputs, self._lockstep.propose(shape))

    def _launch_together(self, inputs: Inputs, shapes: Future[list[Shape]]) -> Callable[[], Result]:
        work, plan = inputs.work, plan_step(shapes.result(), self._kernels.captured_rows)
        work.replayed, work.whole, work.rank_rows, work.tail_rows = plan
        if padding := plan.rank_rows[self._kernels.ranks.rank] - work.rows.shape[1]:
            work.rows = pad(work.rows, (0, padding), value=-1)  # no seat, and no place among the captures
            work.rows[:2, -padding:] = 0
            work.single_rows += padding
        return self._launch(inputs)
