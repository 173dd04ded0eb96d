"""A fetch between two workers, against one 64 MiB NIXL read between the same two: python -m benchmarks.transfer

`UCX_TLS=tcp` in the environment chooses TCP; otherwise UCX takes shared memory. The model has SmolLM2-135M's KV and
almost none of its arithmetic, so that the holder fills pages quickly.
"""

from __future__ import annotations

import asyncio
import os
import random
import socket
import subprocess
import sys
import time
from statistics import median

from kvferry_engine.transfer.agent import Agent
from kvferry_protocol.messages import Announce, Describe, Fill, Filled, FromWorker, SlabAddress, Source
from kvferry_protocol.settings import env_name
from kvferry_protocol.wire import Connection, connect
from tests.engine.harness import SECRET, worker
from tests.tiny_models import SMOL

SETTINGS = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "hf_overrides": '{"hidden_size": 48, "intermediate_size": 16, "num_attention_heads": 3, "head_dim": 64}',
    "kv_cache_size": "200MiB",
    "host_cache_size": "128MiB",
}
TOKENS, ROUNDS, WARM_ROUNDS = 4096, 7, 4  # by the end of the warm rounds both caches are full and evict, as in service
BUFFER_BYTES = 64 * 2**20


def single_buffer_rate(agent: Agent, name: str, peer: SlabAddress) -> float:
    """NIXL alone. It overwrites the start of the reader's slab, so it comes last."""
    nixl = agent._agent
    local, remote = (nixl.get_xfer_descs([(end.address, BUFFER_BYTES, 0)], "DRAM") for end in (agent.address, peer))
    handle, rates = nixl.initialize_xfer("READ", local, remote, name), []
    for _ in range(ROUNDS):
        began, state = time.perf_counter(), nixl.transfer(handle)
        while state == "PROC":
            state = nixl.check_xfer_state(handle)
        rates.append(BUFFER_BYTES / (time.perf_counter() - began))
    handle.release()
    return median(rates)


async def measure(port: int) -> None:
    async def receive(connection: Connection[FromWorker], kind: type) -> FromWorker:
        while not isinstance(message := await connection.receive(), kind):
            pass
        return message

    async with worker(SMOL, "prefill", **SETTINGS) as reader:
        while True:
            try:
                holder = await connect("127.0.0.1", port, SECRET)
                break
            except ConnectionRefusedError:
                await asyncio.sleep(0.2)
        holder.send(Describe())
        announce, address = await receive(holder, Announce), await receive(holder, SlabAddress)
        assert isinstance(announce, Announce) and isinstance(address, SlabAddress)
        reads, fetches = [], []
        for number in range(WARM_ROUNDS + ROUNDS):
            prompt = random.Random(number).choices(range(1000), k=TOKENS)
            holder.send(Fill(str(number), prompt, b""))
            await receive(holder, Filled)
            before, began = reader.engine.status(), time.perf_counter()
            await reader.submit(Fill(str(number), prompt, b"", Source(announce.worker_id, "127.0.0.1", port)))
            assert (await reader.inbox[str(number)].get()).resumed_tokens == TOKENS
            seconds, after = time.perf_counter() - began, reader.engine.status()
            size = after.kv_bytes_received - before.kv_bytes_received
            reads.append(size / (after.transfer_seconds - before.transfer_seconds))
            fetches.append(size / seconds)
        ceiling = single_buffer_rate(reader.engine.fetcher.peers.agent, announce.worker_id, address)
    print(f"transport {announce.transport}: one buffer {ceiling / 1e9:.2f} GB/s")
    for name, rates in (("slab to slab", reads), ("whole fetch, cache to cache", fetches)):
        rate = median(rates[WARM_ROUNDS:])
        print(f"{name}: {rate / 1e9:.2f} GB/s, {rate / ceiling:.0%} of that")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = SETTINGS | {
        "model": SMOL,
        "port": str(port),
        "fleet_secret": SECRET,
        "device": "cpu",
        "log_level": "error",
    }
    environment = os.environ | {env_name(name): value for name, value in settings.items()}
    with subprocess.Popen([sys.executable, "-m", "kvferry", "prefill"], env=environment) as holder:
        try:
            asyncio.run(asyncio.wait_for(measure(port), 600))
        finally:
            holder.terminate()


if __name__ == "__main__":
    main()
