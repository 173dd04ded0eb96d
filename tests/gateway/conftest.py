"""A real gateway on a real socket, in the test's own event loop, in front of scripted workers."""

import asyncio
import contextlib
import functools
import socket
from dataclasses import dataclass

import httpx
import openai
import pytest

from kvferry_gateway import main
from kvferry_gateway.answers import Service
from kvferry_gateway.model_text import ModelText
from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import GatewaySettings, ModelSettings
from tests.gateway.scripted import SECRET, ScriptedWorker
from tests.gateway.waiting import until

load_text = functools.cache(ModelText)


@dataclass
class Gateway:
    service: Service
    port: int
    http: httpx.AsyncClient
    client: openai.AsyncOpenAI

    async def complete(self, prompt, headers=None, **fields):
        return await self.http.post("/v1/completions", json={"prompt": prompt, **fields}, headers=headers)

    async def sees(self, *workers):
        await until(lambda: set(self.service.fleet.workers) == {worker.id for worker in workers})


@pytest.fixture(scope="session")
def smol_folder():
    return model_folder(ModelSettings(model="HuggingFaceTB/SmolLM2-135M-Instruct"), weights=False)


@pytest.fixture(scope="session")
def tokenizer(smol_folder):
    return load_text(smol_folder, None).tokenizer


@pytest.fixture
async def start_worker():
    workers = []

    async def start(role, host="127.0.0.1", port=0, **options):
        workers.append(await ScriptedWorker(role, **options).start(host, port))
        return workers[-1]

    yield start
    for worker in workers:
        worker.die()


@pytest.fixture
async def decode(start_worker):
    return await start_worker("decode")


@pytest.fixture
async def prefill(start_worker):
    return await start_worker("prefill")


@pytest.fixture
async def start_gateway(smol_folder, start_worker, monkeypatch):
    monkeypatch.setattr(main, "ModelText", load_text)
    async with contextlib.AsyncExitStack() as stack:

        async def stop(service, server, serving):
            # Whatever a test did, the gateway must not be left counting work against any worker.
            workers = list(service.fleet.workers.values())
            server.should_exit = True
            await serving
            assert not any(worker.member.own_queued_tokens for worker in workers)

        async def start(*scripted, **options):
            defaults = {"model": str(smol_folder), "served_model_name": "smol", "fleet_secret": SECRET}
            settings = GatewaySettings(**defaults | {"workers": [worker.address for worker in scripted]} | options)
            service, tenants, server = main.build(settings, main.api_keys(settings, "127.0.0.1"))
            server.capture_signals = contextlib.nullcontext
            listener = socket.create_server(("127.0.0.1", 0))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as uvloop does; saves 40 ms a reply
            port = listener.getsockname()[1]
            serving = asyncio.create_task(main.serve(service, tenants, server, listener))
            stack.push_async_callback(stop, service, server, serving)

            url = f"http://127.0.0.1:{port}"
            http = httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=False)
            client = openai.AsyncOpenAI(
                base_url=f"{url}/v1",
                api_key="none",
                max_retries=0,
                http_client=openai.DefaultAsyncHttpxClient(trust_env=False, verify=False),
            )
            gateway = Gateway(
                service, port, await stack.enter_async_context(http), await stack.enter_async_context(client)
            )
            await gateway.sees(*scripted)
            return gateway

        yield start


@pytest.fixture
async def gateway(start_gateway, decode):
    return await start_gateway(decode)
