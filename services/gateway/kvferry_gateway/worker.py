"""One connected worker, and the jobs that this gateway has on it.

Every job is accepted or fails, and every accepted job finishes or fails, in bounded time: when the connection closes or
the worker falls silent, all of its jobs are marked as lost.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from kvferry_gateway.index import PageIndex
from kvferry_gateway.routing import Candidate
from kvferry_protocol.messages import (
    STATUS_SECONDS,
    Accepted,
    Announce,
    Cancel,
    Failed,
    Fill,
    Filled,
    FinishReason,
    FromWorker,
    Generate,
    Source,
    Started,
    Status,
    Tokens,
)
from kvferry_protocol.wire import Connection, WireError

SILENCE_SECONDS = 8 * STATUS_SECONDS


class Job:
    """One `Fill` or `Generate` on one worker. The worker writes the fields, and one task waits on them."""

    def __init__(self, worker: Worker, id: str, keys: Sequence[bytes], missing_tokens: int) -> None:
        self.worker = worker
        self.id = id
        self.accepted = False
        self.refusal: Failed | None = None
        self.lost = False
        self.resumed_tokens: int | None = None
        self.tokens: list[int] = []  # made, and not yet taken
        self.finish_reason: FinishReason | None = None
        self._keys = keys
        self._missing_tokens = missing_tokens
        self._queued = True
        self._waiter: asyncio.Future[None] | None = None
        worker.index.expect(keys)
        worker.own_queued_tokens += missing_tokens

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
        if self._queued:
            self._queued = False
            self.worker.own_queued_tokens -= self._missing_tokens
            self.worker.index.stop_expecting(self._keys)
            if computed:
                self.worker.index.saw(self._keys)


class Worker:
    def __init__(self, connection: Connection[FromWorker], announce: Announce, host: str, port: int) -> None:
        self.announce = announce
        self.source = Source(announce.worker_id, host, port)
        self.status = Status(**dict.fromkeys(Status.__struct_fields__, 0))
        self.index = PageIndex(announce.reaches, announce.page_size)
        self.loop = asyncio.get_running_loop()
        self.last_used = 0.0
        self.own_queued_tokens = 0
        self._connection = connection
        self._jobs: dict[str, Job] = {}
        # A status is up to a second old, so it is trusted only for the load that other gateways brought.
        self._foreign_queued_tokens = 0
        self._foreign_requests = 0

    def candidate(self, keys: Sequence[bytes]) -> Candidate:
        held_tokens = self.index.held_tokens(keys)
        return Candidate(
            held_tokens=held_tokens,
            expected_tokens=self.index.expected_tokens(keys) if self.own_queued_tokens else held_tokens,
            queued_tokens=self.own_queued_tokens + self._foreign_queued_tokens,
            requests=len(self._jobs) + self._foreign_requests,
        )

    def reserve(self, id: str, keys: Sequence[bytes], missing_tokens: int) -> Job:
        """Count a job against this worker at once, so that the next request is routed with it in mind."""
        self.last_used = time.monotonic()
        job = self._jobs[id] = Job(self, id, keys, missing_tokens)
        return job

    def send(self, message: Fill | Generate) -> None:
        self._connection.send(message)

    def cancel(self, job: Job) -> None:
        if self._jobs.pop(job.id, None):
            job.leave_queue(computed=False)
            self._connection.send(Cancel(job.id))

    async def listen(self) -> None:
        """Deliver the worker's messages. It ends only by raising, with an `OSError` if the worker is gone."""
        try:
            async with asyncio.timeout(SILENCE_SECONDS) as silence:
                while True:
                    message = await self._connection.receive()
                    if isinstance(message, Tokens):
                        self._take_tokens(message)
                    elif isinstance(message, Status):
                        silence.reschedule(self.loop.time() + SILENCE_SECONDS)
                        self._take_status(message)
                    elif isinstance(message, Accepted | Started | Filled | Failed):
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
                job.finish_reason = output.finish_reason
                job.leave_queue(computed=True)
                job.wake()

    def _take_status(self, status: Status) -> None:
        self.status = status
        self._foreign_queued_tokens = max(0, status.queued_tokens - self.own_queued_tokens)
        self._foreign_requests = max(0, status.running + status.waiting - len(self._jobs))

    def _take_progress(self, message: Accepted | Started | Filled | Failed) -> None:
        job = self._jobs.get(message.id)
        if job is None:
            return
        match message:
            case Accepted():
                job.accepted = True
                job.wake()
            case Started():
                job.resumed_tokens = message.resumed_tokens
            case Filled():
                job.leave_queue(computed=True)
            case Failed():
                job.refusal = message
                job.leave_queue(computed=False)
                job.wake()
