"""The threads that run tapes. The caller is one of them, and none holds the GIL meanwhile.

Nobody waits for a thread, only for tasks: a task is claimed when it can start at once, and whoever finishes a call's
last task opens the next call. A thread that is asleep or off its core between tasks therefore delays no one. A thread
reads the tape only while it holds a task, so a latecomer never sees a tape that has been freed.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from kvferry_kernels.cpu.compiler import Floats, Longs, Routine, native
from kvferry_kernels.cpu.cores import NO_SLOT, CoreTable, share
from kvferry_kernels.cpu.intrinsics import (
    address,
    at,
    atomic_increment,
    atomic_load,
    atomic_replace,
    atomic_store,
    call_routine,
    longs_at,
    now_ns,
    pause,
    read,
    sleep_us,
    write,
    yield_core,
)
from kvferry_kernels.cpu.memory import Arena
from kvferry_kernels.cpu.tape import ARGUMENTS, CODE, LENGTH, TASKS, Tape

WORKSPACE_FLOATS = 8 << 20  # for each thread; only what is touched takes memory

# The board that a team shares. Tasks are numbered from the team's birth, so a stale claim can never succeed.
_CLAIMED, _FINISHED, _CALL_START, _CALL_END, _CALL, _SLOT, _BOARD_WORDS = range(7)

_SPIN_NS = 5_000  # A waiting thread spins for this long, then offers its core to others,
_YIELD_NS = 300_000  # and after this long it sleeps, so that the thread it waits for can move to its core.
_NAP_US = 50
_REVIEW_NS = 100_000  # how often a thread looks at the core table
_BENCHED_US = 1_000  # likewise, while its core is another worker's


class _Shared(NamedTuple):
    board: Longs
    stamps: Longs
    cores: int


@native
def _open_call(board: Longs, call: Longs, start: int) -> None:
    if call[CODE]:
        board[_CALL_START] = start
        atomic_store(board, _CALL, address(call, 0))
        atomic_store(board, _CALL_END, start + call[TASKS])
    else:
        atomic_store(board, _CALL, 0)


@native
def _work(rank: int, workspace: Floats, shared: _Shared) -> None:
    """Run tasks until the tape ends."""
    board = shared.board
    last_worked, next_review = now_ns(), 0
    while atomic_load(board, _CALL):
        now = now_ns()
        if now >= next_review:
            slot = atomic_load(board, _SLOT)
            if rank == 0 and slot != NO_SLOT:
                atomic_store(shared.stamps, slot, now)
            if rank >= share(shared.stamps, slot, shared.cores, now):
                sleep_us(_BENCHED_US)
                continue
            next_review = now + _REVIEW_NS
        task = atomic_load(board, _CLAIMED)
        if task < atomic_load(board, _CALL_END):
            if atomic_replace(board, _CLAIMED, task, task + 1):
                call, start = longs_at(board[_CALL]), board[_CALL_START]
                end = start + call[TASKS]
                call_routine(call[CODE], at(call, ARGUMENTS), task - start, workspace)
                if atomic_increment(board, _FINISHED) == end:
                    _open_call(board, at(call, call[LENGTH]), end)
                last_worked = now_ns()
        elif now - last_worked < _SPIN_NS:
            pause()
        elif now - last_worked < _YIELD_NS:
            yield_core()
        else:
            sleep_us(_NAP_US)


@Routine
def _take_part(rank: int, workspace: Floats, shared: _Shared, bell: int, tape: Longs, slot: int, helpers: int) -> None:
    """Rank 0 rings for `helpers` and runs `tape`. The others help at each ring, until the bell's pipe is closed."""
    if rank == 0:
        atomic_store(shared.board, _SLOT, slot)
        _open_call(shared.board, tape, shared.board[_CALL_END])
        if helpers:
            write(bell, workspace, helpers)
    while rank == 0 or read(bell, workspace, 1) != 0:
        _work(rank, workspace, shared)
        if rank == 0:
            return


class Team:
    """Between tapes the helpers block on a pipe, which takes no CPU time and needs no GIL to wake from."""

    def __init__(self, cores: int, table: CoreTable) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._entry = _take_part.entry()
        arena = Arena()
        board = arena.take(8 * _BOARD_WORDS)
        workspaces = [arena.take(4 * WORKSPACE_FLOATS) for _ in range(cores)]
        self._memory = (board, table.stamps, *workspaces)
        self._workspace = workspaces[0].ctypes.data
        self._shared = _Shared(board.ctypes.data, table.stamps.ctypes.data, cores)
        listening, self._bell = os.pipe()
        weakref.finalize(self, os.close, self._bell)
        for rank in range(1, cores):
            arguments = (self._entry, rank, workspaces[rank].ctypes.data, self._shared, os.dup(listening), self._memory)
            threading.Thread(target=_help, args=arguments, name=f"cpu-kernels-{rank}", daemon=True).start()
        os.close(listening)

    def run(self, tape: Tape) -> None:
        start = ctypes.addressof(ctypes.c_char.from_buffer(tape.words))
        helpers = max(0, min(self._shared.cores, tape.most_tasks) - 1)
        arguments = _take_part.arguments.pack(*self._shared, self._bell, start, self._table.slot, helpers)
        with self._lock:
            self._entry(arguments, 0, self._workspace)


def _help(entry: Callable[..., None], rank: int, workspace: int, shared: _Shared, bell: int, _memory: object) -> None:
    """Keeps the team's memory alive, as arrays: a daemon thread that frees a tensor can abort an exiting process."""
    entry(_take_part.arguments.pack(*shared, bell, 0, NO_SLOT, 0), rank, workspace)
    os.close(bell)
