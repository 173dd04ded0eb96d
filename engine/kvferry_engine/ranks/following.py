"""The life of a follower in tensor parallelism: one thread repeats rank 0's passes, and another its copies."""

from __future__ import annotations

import gc
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch

from kvferry_engine.passes import Passes
from kvferry_engine.ranks.group import Group
from kvferry_engine.ranks.link import Link
from kvferry_engine.ranks.orders import unpack_copy, unpack_pass
from kvferry_engine.tiers.copier import Copier, Gate


class Follower:
    def __init__(self, group: Group, passes: Passes, slab_bytes: int) -> None:
        self._passes = passes
        self._copier = Copier(passes.arena, passes.device.host_empty(slab_bytes, group.slab_file), passes.device)
        ((self._pass_link, self._copy_link),) = group.links
        # Those of the latest load. If a pass was meant for an earlier one, that has ended, and these do no harm.
        self._gates: Sequence[Gate] = ()
        self._launched: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def run(self) -> NoReturn:
        """Follow until a thread fails, as all do once rank 0 is gone."""
        torch.set_num_threads(1)  # torch's own threads would spin against those of the kernels
        sys.setswitchinterval(0.0005)
        gc.freeze()
        errors: queue.SimpleQueue[BaseException] = queue.SimpleQueue()

        def repeat(work: Callable[[], None]) -> None:
            try:
                while True:
                    work()
            except BaseException as error:
                errors.put(error)

        for name, work in {"device": self._pass, "results": self._report, "orders": self._copy}.items():
            threading.Thread(target=repeat, args=(work,), name=name, daemon=True).start()
        raise errors.get()

    def _pass(self) -> None:
        passes = self._passes
        work, waits = unpack_pass(self._pass_link.recv_bytes())
        loads = self._gates if waits else ()
        passes.stage(work, torch.empty(0), loads)
        with passes.kernels.busy():
            outputs = passes.forward(work, loads)
            for _ in passes.project(work, outputs) if work.whole else ():
                pass  # rank 0 needs our part of the logits
        self._launched.put(passes.device.snapshot(outputs[:0]))

    def _report(self) -> None:
        self._launched.get()()
        _answer(self._pass_link)

    def _copy(self) -> None:
        direction, targets, sources = unpack_copy(self._copy_link.recv_bytes())
        if direction == "to_device_by_layer":
            self._gates = self._copier.to_device_by_layer(targets, sources)
            _answer(self._copy_link)
            for gate in self._gates:
                gate.result()  # a load that failed must not pass for done
        else:
            getattr(self._copier, direction)(targets, sources)
        self._copier.last.result()
        _answer(self._copy_link)


def _answer(link: Link) -> None:
    link.send_bytes(b"")
