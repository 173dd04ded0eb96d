"""One connected worker, and the jobs that this gateway has on it.

Every job is accepted or fails, and every accepted job finishes or fails, in bounded time: when the connection closes or
the worker falls silent, all of its jobs are marked as lost.
"""

from __future__ import annotations

import asyncio

from kvferry_gateway.router import Booking, Member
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


class Job:
    """One `Fill` or `Generate` on one worker. The worker writes the fields, and one task waits on them."""

    def __init__(self, worker: Worker, id: str, booking: Booking) -> None:
        self.worker = worker
        self.id = id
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
        self.member = member
        self.announce = member.announce
        self.index = member.index
        self.source = Source(member.announce.worker_id, host, port)
        self.loop = asyncio.get_running_loop()
        self._connection = connection
        self._jobs: dict[str, Job] = {}

    @property
    def status(self) -> Status:
        return self.member.status

    def open(self, id: str, booking: Booking) -> Job:
        """The job lasts until `cancel`, which is due even if it finishes."""
        job = self._jobs[id] = Job(self, id, booking)
        return job

    def send(self, message: Fill | Generate) -> None:
        self._connection.send(message)

    def passed_on(self, job: Job, size: int) -> None:
        """Let the worker send `size` more bytes of rows. It is told in lumps, which are far short of a pause."""
        job.passed_bytes += size
        if job.passed_bytes >= ROWS_BYTES and job.id in self._jobs:
            self._connection.send(Taken(job.id, job.passed_bytes))
            job.passed_bytes = 0

    def cancel(self, job: Job) -> None:
        if self._jobs.pop(job.id, None):
            self.member.release(job.booking)
            self._connection.send(Cancel(job.id))

    async def listen(self, *, patient: bool = False) -> None:
        """Deliver the worker's messages. It ends only by raising, with an `OSError` if the worker is gone.

        A worker in this very process cannot be lost, though the process can be paused: for that one, be `patient`.
        """
        try:
            async with asyncio.timeout(None if patient else SILENCE_SECONDS) as silence:
                while True:
                    message = await self._connection.receive()
                    if isinstance(message, Tokens):
                        self._take_tokens(message)
                    elif isinstance(message, Status):
                        silence.reschedule(None if patient else self.loop.time() + SILENCE_SECONDS)
                        self.member.report(message)
                    elif isinstance(message, Rows | Accepted | Started | Scored | Filled | Failed):
                        self._take_progress(message)
        except TimeoutError:
            raise WireError(f"it sent no status for {SILENCE_SECONDS:g} s") from None
        finally:
            for job in self._jobs.values():
                job.lost = True
                job.wake()

    def _take_tokens(self, message: Tokens) -> None:
        for output in message.outputs:
            if job := self._jobs.get(output.id):
                job.tokens += output.tokens
                if output.scores:
                    job.scores += output.scores
                job.finish_reason = output.finish_reason
                job.leave_queue(computed=True)
                job.wake()

    def _take_progress(self, message: Rows | Accepted | Started | Scored | Filled | Failed) -> None:
        job = self._jobs.get(message.id)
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
                job.leave_queue(computed=True)
            case Failed():
                job.refusal = message
                job.leave_queue(computed=False)
                job.wake()
