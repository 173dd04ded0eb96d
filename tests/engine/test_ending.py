"""How a worker ends: by draining, or because it is stuck."""

import asyncio
import threading

import pytest

from kvferry_engine import watchdog
from kvferry_engine import worker as worker_module
from kvferry_protocol.messages import Cancel, Output, Status
from tests.engine.harness import Refused, worker
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of, worst_shortfall


async def test_a_draining_worker_finishes_its_streams_takes_no_more_and_waits_for_its_gateway(llama):
    folder, model = llama
    async with worker(folder) as decode:
        running = await decode.start(prompt_of(20), 200)
        draining = asyncio.create_task(decode.worker.drain())
        while not (isinstance(status := await decode.inbox[None].get(), Status) and status.draining):
            pass
        with pytest.raises(Refused, match="draining"):
            await decode.generate(prompt_of(5), 1)
        answer = await decode.finish(running)
        assert (len(answer.tokens), worst_shortfall(model, prompt_of(20), answer.tokens)) == (200, 0)
        await decode.settle()
        assert not draining.done()
        decode.connection.close()
        await draining


async def test_a_gateway_that_never_leaves_is_not_waited_for_for_ever(llama, monkeypatch):
    monkeypatch.setattr(worker_module, "LINGER_SECONDS", 0.01)
    async with worker(llama[0]) as decode:
        running = await decode.start(prompt_of(20), 200)
        await decode.worker.drain()
        assert len((await decode.finish(running)).tokens) == 200


@needs_nixl
async def test_a_stream_moves_with_its_pages_and_the_peer_does_not_keep_the_worker(llama):
    folder, model = llama
    tokens = prompt_of(50)
    async with worker(folder) as old, worker(folder) as new:
        running = await old.start(tokens, 2000)
        draining = asyncio.create_task(old.worker.drain())
        while len(tokens) < 120:
            if isinstance(output := await old.inbox[running].get(), Output):
                tokens = (tokens + output.tokens)[:120]
        old.connection.send(Cancel(running))
        answer = await new.generate(tokens, 10, answered=70, source=old.source)
        assert (answer.resumed, worst_shortfall(model, tokens, answer.tokens)) == (112, 0)
        old.connection.close()
        await draining
        assert new.engine.fetcher.peers.links


async def test_a_step_that_never_ends_is_fatal_and_a_long_prompt_is_not(llama, monkeypatch):
    class ExitedError(Exception):
        pass

    def leave(status):
        raise ExitedError(status)

    monkeypatch.setattr(watchdog.os, "_exit", leave)
    monkeypatch.setattr(watchdog.faulthandler, "dump_traceback_later", lambda *_, **__: None)
    monkeypatch.setattr(watchdog.faulthandler, "dump_traceback", lambda: None)
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "LEAST_STEP_SECONDS", 1)
    async with worker(llama[0], max_num_batched_tokens=2) as decode:
        watching, thaw = asyncio.create_task(watchdog.watch(decode.engine)), threading.Event()
        await decode.generate(prompt_of(2000), 1)
        assert not watching.done()
        decode.engine.loaded.runner._launcher.submit(thaw.wait)
        stuck = await decode.start(prompt_of(2), 1)
        try:
            with pytest.raises(ExitedError, match="1"):
                await watching
        finally:
            thaw.set()
        await decode.finish(stuck)
