import asyncio
from contextlib import suppress

import pytest

from kvferry_protocol.messages import Accepted, Cancel, Fill
from kvferry_protocol.wire import WireError, accept, connect


@pytest.fixture
async def port():
    async def answer(reader, writer):
        with suppress(WireError):
            connection = await accept(reader, writer, "right")
            while True:
                connection.send(Accepted((await connection.receive()).id))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


async def test_messages_arrive_whole_and_in_order(port):
    connection = await connect("127.0.0.1", port, "right")
    connection.send(Fill("large", list(range(500_000)), b""))
    connection.send(Cancel("small"))
    assert [await connection.receive() for _ in range(2)] == [Accepted("large"), Accepted("small")]
    connection.close()


async def test_a_different_secret_is_refused(port):
    with pytest.raises(WireError, match="different fleet secret"):
        await connect("127.0.0.1", port, "wrong")


async def test_a_message_that_breaks_its_schema_ends_the_connection(port):
    connection = await connect("127.0.0.1", port, "right")
    connection.send(Fill("negative", [-1], b""))
    with pytest.raises(WireError, match="closed"):
        await connection.receive()
    connection.close()
