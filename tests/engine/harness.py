"""Real workers inside the test's own process, spoken to over real sockets as a gateway would."""

import asyncio
import itertools
import os
import socket
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

from kvferry_decode.main import POLICY as DECODE
from kvferry_engine.loading import load
from kvferry_engine.worker import Worker
from kvferry_prefill.main import POLICY as PREFILL
from kvferry_protocol.messages import (
    Accepted,
    Failed,
    Fill,
    Generate,
    Rows,
    Sampling,
    Scored,
    Source,
    Started,
    Taken,
    Tokens,
)
from kvferry_protocol.settings import WorkerSettings
from kvferry_protocol.wire import connect

os.environ.setdefault("UCX_NET_DEVICES", "lo")

SECRET = "a secret for tests"
_ids = itertools.count()


class Refused(Exception):
    pass


@dataclass
class Answer:
    tokens: list
    resumed: int
    finish_reason: str
    scores: list
    prompt_scores: list
    rows: dict  # the `Rows` messages of each kind


class Client:
    """One connection to one worker."""

    def __init__(self, worker, port, connection):
        self.worker, self.engine, self.connection = worker, worker.engine, connection
        self.source = Source(worker.id, "127.0.0.1", port)
        self.inbox = defaultdict(asyncio.Queue)

    async def listen(self):
        with suppress(OSError):
            while True:
                message = await self.connection.receive()
                for item in message.outputs if isinstance(message, Tokens) else [message]:
                    self.inbox[getattr(item, "id", None)].put_nowait(item)

    async def submit(self, message):
        self.connection.send(message)
        answer = await self.inbox[message.id].get()
        if isinstance(answer, Failed):
            raise Refused(answer.reason, answer.message)
        assert isinstance(answer, Accepted)

    async def start(
        self, prompt, max_tokens, *, through=None, source=None, salt=b"", answered=0, captures=(), **sampling
    ):
        """Send a request, greedy unless told otherwise, and return its id. `through` is a prefill worker's client."""
        request_id = f"r{next(_ids)}"
        if through:
            await through.submit(Fill(request_id, prompt[:-1], salt, captures=dict(captures)))
        options = Sampling(max_tokens, **{"temperature": 0.0} | sampling)
        await self.submit(
            Generate(request_id, prompt, salt, options, through.source if through else source, answered, dict(captures))
        )
        return request_id

    async def finish(self, request_id):
        started, tokens, scores, prompt_scores, rows = None, [], [], [], defaultdict(list)
        while True:
            output = await self.inbox[request_id].get()
            if isinstance(output, Failed):
                raise Refused(output.reason, output.message)
            if isinstance(output, Rows):
                rows[output.kind].append(output)
                self.connection.send(Taken(request_id, len(output.data)))
                continue
            if started is None:
                started = output
                assert isinstance(started, Started)
                continue
            if isinstance(output, Scored):
                assert output.start == 1 + len(prompt_scores)
                assert not tokens
                prompt_scores += output.scores
                continue
            tokens += output.tokens
            scores += output.scores or ()
            if output.finish_reason:
                return Answer(tokens, started.resumed_tokens, output.finish_reason, scores, prompt_scores, rows)

    async def generate(self, prompt, max_tokens, **options):
        return await self.finish(await self.start(prompt, max_tokens, **options))

    @contextmanager
    def watch_logits(self):
        """One answer's logits, by position and in order. Those after a wrong draft are replaced in time."""
        kernels, seen = self.engine.loaded.kernels, {}
        sample = kernels.sample

        def watched(logits, rows):
            seen.update(zip(rows.position.tolist(), logits.clone(), strict=True))
            return sample(logits, rows)

        kernels.sample = watched
        yield seen
        kernels.sample = sample

    async def settle(self):
        """Wait until the worker is idle with nothing pinned, and return its status."""
        async with asyncio.timeout(60):
            while not self.engine.idle or self.engine.status().pinned_pages or self.engine.status().unsaved_pages:
                await asyncio.sleep(0.005)
        assert self.engine.pool.room == self.engine.pool.blocks
        return self.engine.status()


@asynccontextmanager
async def worker(model, role="decode", *, kernels=None, **settings):
    """Start a float32 worker on the CPU's kernels, or on `kernels`, and give a client of it."""
    defaults = {"dtype": "float32", "kv_cache_size": "8MiB", "host_cache_size": "4MiB"}
    device = kernels.device.type if kernels else "cpu"
    settings = WorkerSettings(model=str(model), fleet_secret=SECRET, device=device, **defaults | settings)
    loaded = load(settings, PREFILL if role == "prefill" else DECODE, kernels)
    running = Worker(settings, role, loaded)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    try:
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(running.serve(listener))
            client = Client(running, port, await connect("127.0.0.1", port, SECRET))
            tasks.create_task(client.listen())
            yield client
            client.connection.close()
            serving.cancel()
    finally:
        running.engine.close()
