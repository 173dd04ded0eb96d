"""Telling a slow client from one that has stopped, behind the kernel's usual buffers."""

import asyncio
import socket
import sys

import pytest
import uvicorn
from uvicorn.server import ServerState

from kvferry_gateway import readers


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what a socket still holds")
async def test_a_client_that_reads_only_from_the_kernels_buffer_is_kept_until_it_stops():
    loop = asyncio.get_running_loop()
    config = uvicorn.Config(lambda *_: None, ws="none", log_config=None)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
        client.connect(listener.getsockname())
        transport, protocol = await loop.connect_accepted_socket(
            lambda: readers.ImpatientProtocol(config, ServerState(), {}), listener.accept()[0]
        )
        transport.write(bytes(2**24))

        def check():
            """Run the protocol's next check now."""
            protocol._check._run()

        for _ in range(2 * readers._CHECKS):
            wanted = 2**14
            while wanted:
                wanted -= len(client.recv(wanted))
            check()
            assert not transport.is_closing()
        for _ in range(100 * readers._CHECKS):
            if not transport.is_closing():
                check()
        assert transport.is_closing()
        await asyncio.sleep(0)
