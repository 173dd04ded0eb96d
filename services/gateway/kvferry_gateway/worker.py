"""One connected worker, and the jobs that this gateway has on it.

Every job is accepted or fails, and every accepted job finishes or fails, in bounded time: when the connection closes or
the worker falls silent, all of its jobs are marked as lost. Silence is counted only while this process runs, so a
gateway that was itself stalled loses no worker.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from kvferry_gateway.router import Booking, Member
from kvferry_gateway.suspects import Conduct
from kvferry_protocol.messages import (
    ROWS_BYTES,
    STATUS_SECONDS,
    Accepted,
    Cancel,
    Failed,
    Fill,
    Filled,
    FinishReason,
    FromWorker,
    Generate,
    Output,
    Rows,
    Score,
    Scored,
    Source,
    Started,
    Status,
    Taken,
    Tokens,
)
from kvferry_protocol.wire import Connection, WireError

SILENCE_SECONDS = 8 * STATUS_SECONDS
QUIET_SECONDS = 2.5 * STATUS_SECONDS  # after which a worker is avoided, though it keeps its jobs
TICK_SECONDS = 0.25


class SilenceError(WireError):
    """The worker is frozen or cut off, and not known to have crashed."""


class Job:
    """One `Fill` or `Generate` on one worker. The worker writes the fields, and one task waits on them."""

    def __init__(self, worker: Worker, id: str, booking: Booking, conduct: Conduct, answered: int) -> None:
        self.worker = worker
        self.id = id
        self.conduct = conduct
        self.sources: list[Worker] = []  # that it may fetch from, until it starts
        self.sent = self.filled = False
        self.made = 0  # tokens, after the `answered` that it was given
        self._answered = answered
        self.accepted = False
        self.refusal: Failed | None = None
        self.lost = False
        self.resumed_tokens: int | None = None
        self.tokens: list[int] = []  # made, and not yet taken
        self.scores: list[Score] = []  # of those, if they were asked for
        self.prompt_scores: list[Score] = []
        self.rows: list[Rows] = []  # sent, and not yet given to the choice
        self.passed_bytes = 0  # of rows that have left the gateway, and that the worker has not been told of
        self.finish_reason: FinishReason | None = None
        self.booking = booking
        self._waiter: asyncio.Future[None] | None = None

    @property
    def working(self) -> bool:
        return not (self.finish_reason or self.filled or self.refusal or self.lost)

    def send(self, message: Fill | Generate) -> None:
        self.sent = True
        self.worker.connection.send(message)

    def take(self, output: Output) -> None:
        self.tokens += output.tokens
        if output.scores:
            self.scores += output.scores
        self.finish_reason = output.finish_reason
        self.made += len(output.tokens)
        self.conduct.advance(self._answered + self.made, finished=output.finish_reason is not None)
        self.leave_queue(computed=True)
        self.wake()

    def change(self) -> asyncio.Future[None]:
        self._waiter = self.worker.loop.create_future()
        return self._waiter

    async def answered(self) -> bool:
        """Wait for the worker's first word, and say whether it took the job."""
        while not (self.accepted or self.refusal or self.lost):
            await self.change()
        return self.accepted and not (self.refusal or self.lost)

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def leave_queue(self, *, computed: bool) -> None:
        self.worker.member.dequeue(self.booking, computed=computed)


class Worker:
    def __init__(self, connection: Connection[FromWorker], member: Member, host: str, port: int) -> None:
        self.ranks = [self]  # with data-parallel attention, all that live and die with this one, in order
        self.member = member
        self.announce = member.announce
        self.index = member.index
        self.source = Source(member.announce.worker_id, host, port)
        self.loop = asyncio.get_running_loop()
        self.connection = connection
        self.jobs: dict[str, Job] = {}
        self.draining = False
        self._silent_seconds = 0.0

    @property
    def status(self) -> Status:
        return self.member.status

    @property
    def id(self) -> str:
        return self.announce.worker_id

    @property
    def quiet(self) -> bool:
        return self._silent_seconds >= QUIET_SECONDS

    def open(self, id: str, booking: Booking, conduct: Conduct, answered: int) -> Job:
        """The job lasts until `cancel`, which is due even if it finishes."""
        job = self.jobs[id] = Job(self, id, booking, conduct, answered)
        return job

    def passed_on(self, job: Job, size: int) -> None:
        """Let the worker send `size` more bytes of rows. It is told in lumps, which are far short of a pause."""
        job.passed_bytes += size
        if job.passed_bytes >= ROWS_BYTES and job.id in self.jobs:
            self.connection.send(Taken(job.id, job.passed_bytes))
            job.passed_bytes = 0

    def cancel(self, job: Job) -> None:
        if self.jobs.pop(job.id, None):
            self.member.release(job.booking)
            self.connection.send(Cancel(job.id))

    async def listen(self, needed: Callable[[Worker], bool], *, patient: bool = False) -> None:
        """Deliver the worker's messages until it is draining and not `needed`. Raises `OSError` if it is gone.

        A worker in this very process cannot be lost, though it can be slow: for that one, be `patient`.
        """
        if patient:
            return await self._deliver()
        delivering = asyncio.create_task(self._deliver())
        try:
            while not self.draining or needed(self):
                began = self.loop.time()
                if (await asyncio.wait([delivering], timeout=TICK_SECONDS))[0]:
                    return delivering.result()
                self._silent_seconds += min(self.loop.time() - began, 2 * TICK_SECONDS)
                if self._silent_seconds >= SILENCE_SECONDS + TICK_SECONDS:  # its last word came during a tick
                    raise SilenceError(f"it sent nothing for {SILENCE_SECONDS:g} s")
                if self.quiet:
                    self.member.set("quiet", True)
                if self.draining:  # there may be somewhere to move to by now
                    self._wake_jobs()
        finally:
            if not delivering.cancel():
                delivering.exception()

    def lose_jobs(self) -> None:
        for job in self.jobs.values():
            job.lost = True
        self._wake_jobs()

    async def _deliver(self) -> None:
        while True:
            message = await self.connection.receive()
            if self.quiet:
                self.member.set("quiet", False)
            self._silent_seconds = 0
            if isinstance(message, Tokens):
                for output in message.outputs:
                    if job := self.jobs.get(output.id):
                        job.take(output)
            elif isinstance(message, Status):
                self.member.report(message)
                if message.draining:
                    self._drain()
            elif isinstance(message, Rows | Accepted | Started | Scored | Filled | Failed):
                self._take_progress(message)

    def _drain(self) -> None:
        if not self.draining:
            self.draining = True
            self.member.set("draining", True)
            self._wake_jobs()

    def _wake_jobs(self) -> None:
        for job in self.jobs.values():
            job.wake()

    def _take_progress(self, message: Rows | Accepted | Started | Scored | Filled | Failed) -> None:
        job = self.jobs.get(message.id)
        if job is None:
            return
        match message:
            case Rows():
                job.rows.append(message)
                job.wake()
            case Accepted():
                job.accepted = True
                job.wake()
            case Started():
                job.resumed_tokens = message.resumed_tokens
            case Scored():
                job.prompt_scores[message.start - 1 :] = message.scores
            case Filled():
                job.filled = True
                job.leave_queue(computed=True)
            case Failed():
                if message.reason == "draining":
                    self._drain()
                job.refusal = message
                job.leave_queue(computed=False)
                job.wake()
