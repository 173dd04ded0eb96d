"""Ranks watch each other, so that the whole worker ends once one of them has died, been stopped or fallen silent.

A lifeline joins rank 0 to each other rank. Their empty messages on it are beats, and any other is their last words.
A watch counts its own ticks, so time in which all ranks were stopped together is held against none.
"""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

import psutil

from kvferry_engine.ranks.link import Link, readable
from kvferry_protocol.logs import log

TICK_SECONDS = 0.5
STOPPED_SECONDS = 2.0
SILENT_SECONDS = 20.0  # less than a step is allowed, so that the log can name the rank
_EXIT_SECONDS = 5.0
_START_GRACE_SECONDS = 30.0  # for rank 0 to come to its next collective, and report a failed start as its own error


class _Peer:
    def __init__(self, pid: int) -> None:
        self.silent_ticks = 0
        self._stopped_ticks = 0
        self._process = psutil.Process(pid)

    def tick(self, *, beats: bool) -> str | None:
        """How the peer hangs, if it does."""
        with suppress(psutil.Error):  # its lifeline tells of a death
            self._stopped_ticks = self._stopped_ticks + 1 if self._process.status() == psutil.STATUS_STOPPED else 0
        self.silent_ticks = self.silent_ticks + 1 if beats else 0
        if self.silent_ticks * TICK_SECONDS > SILENT_SECONDS:
            return f"has been silent for {SILENT_SECONDS:.0f} s"
        return "is stopped" if self._stopped_ticks * TICK_SECONDS > STOPPED_SECONDS else None


class Watch:
    def __init__(self, own_process: bool) -> None:
        """Without its `own_process`, rank 0 is part of somebody's program, which must not be ended."""
        self.serving = False  # until then, a failure is an error of the start
        self.expects_beats = False  # loading can hold a rank's GIL for long
        self.failure: str | None = None
        self.aborts: list[Callable[[], None]] = []  # these release whoever waits for a rank that is gone
        self._own_process = own_process

    def verdict(self) -> str | None:
        """Which rank failed and how, for a thread that has just lost touch with one."""
        return self.failure

    def close(self) -> None:
        """End the ranks that this one started."""


class LeaderWatch(Watch):
    """Another rank's watch on rank 0, whose own watchdog sees to everything but being stopped."""

    def __init__(self, lifeline: Link, own_process: bool) -> None:
        super().__init__(own_process)
        threading.Thread(target=self._run, args=(os.getppid(), lifeline), name="ranks", daemon=True).start()

    def _run(self, pid: int, lifeline: Link) -> None:
        with suppress(OSError, psutil.Error):
            leader = _Peer(pid)
            while not readable([lifeline], TICK_SECONDS):
                lifeline.send_bytes(b"")
                if self._own_process and (trouble := leader.tick(beats=False)):
                    log.error("rank 0 %s, so this worker ends", trouble)
                    os.kill(pid, signal.SIGKILL)
                    break
        os._exit(1)


class MembersWatch(Watch):
    """Rank 0's watch on the others, which it also starts: Linux kills them when the thread that did so ends."""

    def __init__(
        self, starts: Sequence[Callable[[], subprocess.Popen[bytes]]], lifelines: list[Link], own_process: bool
    ) -> None:
        super().__init__(own_process)
        self.children: list[subprocess.Popen[bytes]] = []
        self._lifelines = lifelines
        self._closed, self._judged = threading.Event(), threading.Event()
        started: Future[None] = Future()
        threading.Thread(target=self._run, args=(starts, started), name="ranks", daemon=True).start()
        started.result()

    def verdict(self) -> str | None:
        self._judged.wait(2 * TICK_SECONDS)
        return self.failure

    def close(self) -> None:
        self._closed.set()
        self._end_members()

    def _run(self, starts: Sequence[Callable[[], subprocess.Popen[bytes]]], started: Future[None]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            self.children.extend(start() for start in starts)
            peers = [_Peer(child.pid) for child in self.children]
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        index, trouble = self._until_trouble(peers)
        if not self._closed.is_set():
            self.failure = f"rank {index + 1} {trouble or _cause_of_death(self.children[index])}"
            if self.serving:
                log.error("%s, so this worker ends", self.failure)
            self._judged.set()
            self._end_members()
            if self._own_process and (self.serving or not self._closed.wait(_START_GRACE_SECONDS)):
                if not self.serving:
                    log.error("%s", self.failure)
                os._exit(1)
        for abort in self.aborts:
            abort()

    def _until_trouble(self, peers: Sequence[_Peer]) -> tuple[int, str | None]:
        """Which peer is in trouble, and how. None if its lifeline has closed."""
        due = time.monotonic()
        while True:
            heard = readable(self._lifelines, max(due - time.monotonic(), 0))
            for index, lifeline in enumerate(self._lifelines):
                if lifeline in heard:
                    try:
                        if words := lifeline.recv_bytes():
                            return index, f"did not start: {words.decode()}"
                    except (EOFError, OSError):
                        return index, None
                    peers[index].silent_ticks = 0
            if time.monotonic() >= due:
                due = time.monotonic() + TICK_SECONDS
                for index, peer in enumerate(peers):
                    if trouble := peer.tick(beats=self.expects_beats):
                        return index, trouble

    def _end_members(self) -> None:
        for child in self.children:
            child.kill()
        for child in self.children:
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver must not keep us
                child.wait(_EXIT_SECONDS)


def _cause_of_death(child: subprocess.Popen[bytes]) -> str:
    try:
        status = child.wait(TICK_SECONDS)
    except subprocess.TimeoutExpired:  # freeing a GPU's memory takes a while
        return "has died"
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"got signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
