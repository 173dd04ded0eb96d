"""One call's inputs: all are checked before any is started, and then only a bounded number are in flight."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

from kvferry.offline.errors import InputError, first_error
from kvferry.offline.options import Ask
from kvferry.offline.outputs import RequestOutput
from kvferry.offline.results import request_output
from kvferry_engine.grammar.cache import COMPILES_AT_ONCE
from kvferry_gateway.answers import Answer, Delta, Service, join
from kvferry_gateway.errors import ApiError
from kvferry_protocol.messages import Announce

# A prepared input holds its own copy of its tools and schema, so those past this many are prepared again when due.
KEPT_INPUTS = 4096
_CHOICES_PER_SEAT = 3  # one that runs, one for the step that is already scheduled, and one on its way to the worker

Reader = Callable[[Any, Mapping[str, Any]], Ask]


class Flight:
    """Room for the choices that one LLM's batches have at its worker. Batches take turns at it."""

    def __init__(self, seats: int) -> None:
        # A worker refuses a grammar that waits long for its compiler, so they wait here instead.
        self.compiling = asyncio.Semaphore(COMPILES_AT_ONCE)
        self._size = _CHOICES_PER_SEAT * seats
        self._room = asyncio.Semaphore(self._size)
        self._turn = asyncio.Lock()

    async def enter(self, choices: int) -> Callable[[object], None]:
        """Wait for room, and return what gives it back."""
        taken = 0

        def leave(_: object) -> None:
            for _ in range(taken):
                self._room.release()

        try:
            async with self._turn:
                while taken < min(choices, self._size):
                    await self._room.acquire()
                    taken += 1
        except asyncio.CancelledError:
            leave(None)
            raise
        return leave


class Batch:
    def __init__(
        self, service: Service, salt: bytes, read: Reader, inputs: Sequence[Any], options: Sequence[Mapping[str, Any]]
    ) -> None:
        self.checked = self.finished = self.tokens = 0  # for the progress bar, which reads them from another thread
        self._service, self._salt = service, salt
        self._read, self._inputs, self._options = read, inputs, options
        self._id = secrets.token_hex(6)
        self._kept: dict[int, tuple[Ask, Answer]] = {}
        self._constrained: set[int] = set()
        self._leaders: dict[int, int] = {}  # by the hash of a grammar, the first input that has it
        self._results: dict[int, RequestOutput] = {}

    def check(self, limits: Announce, tick: Callable[[], None]) -> None:
        for index in range(len(self._inputs)):
            with _blaming(index):
                ask, answer = self._open(index)
                answer.prepare(limits)
            if index < KEPT_INPUTS:
                self._kept[index] = ask, answer
            if grammar := answer.sampling.grammar:
                self._constrained.add(index)
                self._leaders.setdefault(hash(grammar), index)
            self.checked += 1
            tick()

    async def run(self, flight: Flight) -> list[RequestOutput]:
        # Only the worker can tell whether a grammar compiles, so one input with each goes ahead of the rest.
        order = dict.fromkeys([*self._leaders.values(), *range(len(self._inputs))])
        try:
            async with asyncio.TaskGroup() as tasks:
                for index in order:
                    ask, answer = self._kept.pop(index) if index in self._kept else self._open(index)
                    leave = await flight.enter(ask.body.n)
                    tasks.create_task(self._answer(index, ask, answer, flight)).add_done_callback(leave)
        except ExceptionGroup as group:
            error = first_error(group)
        else:
            return [self._results[index] for index in range(len(self._inputs))]
        raise error

    def _open(self, index: int) -> tuple[Ask, Answer]:
        ask = self._read(self._inputs[index], self._options[index])
        return ask, Answer(self._service, ask.body, f"{self._id}-{index}", self._salt)

    async def _answer(self, index: int, ask: Ask, answer: Answer, flight: Flight) -> None:
        deltas: list[Delta] = []
        with _blaming(index), closing(answer):
            async with flight.compiling if index in self._constrained else nullcontext():
                await answer.start()
            while not answer.done:
                for delta in await answer.next():
                    deltas.append(delta)
                    self.tokens += len(delta.tokens)
        self._results[index] = request_output(ask, answer, join(deltas))
        self.finished += 1


@contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise InputError(f"input {index}: {error}", index, error.param, error.code) from None
