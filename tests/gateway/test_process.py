import asyncio
import signal
import socket
import sys

import httpx
import pytest

from kvferry_gateway.main import main
from kvferry_protocol.errors import SetupError
from kvferry_protocol.messages import Generate, Output, Tokens
from kvferry_protocol.settings import GatewaySettings
from tests.gateway.scripted import SECRET
from tests.gateway.waiting import until

PROGRAM = """
import socket, sys
from kvferry_gateway.main import main
from kvferry_protocol.settings import GatewaySettings

model, secret, worker, descriptor = sys.argv[1:]
main(GatewaySettings(model=model, fleet_secret=secret, workers=[worker]), socket.socket(fileno=int(descriptor)))
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signalled_gateway_finishes_its_requests_and_returns_without_torch(smol_folder, decode, number):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
        arguments = (smol_folder, SECRET, decode.address, str(listener.fileno()))
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", PROGRAM, *arguments, pass_fds=[listener.fileno()]
        )
    try:
        decode.pause_after = 2
        async with httpx.AsyncClient(timeout=60, trust_env=False) as http:
            reply = asyncio.create_task(http.post(url, json={"messages": [{"role": "user", "content": "Hello"}]}))
            await until(lambda: decode.received)
            process.send_signal(number)
            await asyncio.sleep(0.5)
            decode.send(Tokens([Output(decode.got(Generate)[0].id, [2], "stop")]))
            assert (await reply).json()["usage"]["completion_tokens"] == 3
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SetupError, match=f"port {port}"):
            main(GatewaySettings(model="m", fleet_secret=SECRET, workers=[f"127.0.0.1:{port}"], port=port))
