import asyncio
import json
import signal
import socket
import sys

import httpx
import pytest

from kvferry_gateway.main import main
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import GatewaySettings
from tests.gateway.scripted import SECRET
from tests.gateway.waiting import until

PROGRAM = """
import socket, sys
from kvferry_gateway.main import main
from kvferry_protocol.settings import GatewaySettings

model, secret, descriptor, *workers = sys.argv[1:]
settings = GatewaySettings(model=model, fleet_secret=secret, workers=workers, api_key=['my-key'], log_level='debug')
main(settings, socket.socket(fileno=int(descriptor)))
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signalled_gateway_closes_its_port_and_finishes_its_streams_on_workers_that_come_later(
    smol_folder, decode, start_worker, number
):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        spare_port, port = spare.getsockname()[1], listener.getsockname()[1]
        arguments = (smol_folder, SECRET, str(listener.fileno()), decode.address, f"127.0.0.1:{spare_port}")
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", PROGRAM, *arguments, pass_fds=[listener.fileno()], stderr=asyncio.subprocess.PIPE
        )
    try:
        decode.pause_after = 2
        body = {"messages": [{"role": "user", "content": "Private"}], "max_tokens": 5, "stream": True}
        body["stream_options"] = {"include_usage": True}
        url, headers = f"http://127.0.0.1:{port}", {"Authorization": "Bearer my-key"}
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False) as http:
            idle, writer = await asyncio.open_connection("127.0.0.1", port)
            reply = asyncio.create_task(http.post("/v1/chat/completions", json=body))
            await until(lambda: decode.received)
            process.send_signal(number)
            assert await idle.read() == b""
            writer.close()
            with pytest.raises(httpx.ConnectError):
                await http.get("/health")
            decode.die()
            await start_worker("decode", port=spare_port)
            *_, usage, done = (await reply).text.strip().split("\n\n")
            assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == 5
            assert done == "data: [DONE]"
        _, logged = await process.communicate()
        assert process.returncode == 0
        assert b"DEBUG" in logged and not any(text in logged for text in (b"Private", b"my-key", SECRET.encode()))
    finally:
        if process.returncode is None:
            process.kill()


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SetupError, match=f"port {port}"):
            main(GatewaySettings(model="m", fleet_secret=SECRET, workers=[f"127.0.0.1:{port}"], port=port))
