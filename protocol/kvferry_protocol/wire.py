"""An authenticated connection to a worker, carrying length-prefixed MessagePack.

Each side proves that it knows the fleet's secret without sending it, and no message is decoded before that.
"""

from __future__ import annotations

import asyncio
import hmac
import secrets
import socket
from typing import Generic, TypeVar

import msgspec

from kvferry_protocol.messages import VERSION, FromWorker, Message, ToWorker

HANDSHAKE_SECONDS = 5.0
UNHEARD_SECONDS = 30
MAX_MESSAGE_BYTES = 64 * 2**20
_GREETING = b"kvferry" + VERSION.to_bytes()
_NONCE_BYTES = 16

Incoming = TypeVar("Incoming")


class WireError(ConnectionError):
    """The other side closed the connection, failed to authenticate, or sent something that is no message."""


class Connection(Generic[Incoming]):
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, decoder: msgspec.msgpack.Decoder[Incoming]
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder = decoder

    def send(self, message: Message) -> None:
        """Queue a message without waiting. On a closed connection it is dropped, and `receive` reports the loss."""
        if not self._writer.is_closing():
            body = msgspec.msgpack.encode(message)
            self._writer.write(len(body).to_bytes(4) + body)

    async def receive(self) -> Incoming:
        size = int.from_bytes(await self._read(4))
        if size > MAX_MESSAGE_BYTES:
            raise WireError(f"a message of {size:,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
        try:
            return self._decoder.decode(await self._read(size))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(f"malformed message: {error}") from error

    def close(self) -> None:
        """What is still unsent is dropped, since a frozen peer would otherwise keep the socket open."""
        self._writer.transport.abort()

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, OSError) as error:
            raise WireError("the connection closed") from error

    async def _authenticate(self, secret: str, mine: bytes, theirs: bytes) -> None:
        def proof(side: bytes, challenge: bytes) -> bytes:
            return hmac.digest(secret.encode(), side + challenge, "sha256")

        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                nonce = secrets.token_bytes(_NONCE_BYTES)
                self._writer.write(_GREETING + nonce)
                if await self._read(len(_GREETING)) != _GREETING:
                    raise WireError(f"the other side does not speak version {VERSION} of kvferry's protocol")
                self._writer.write(proof(mine, await self._read(_NONCE_BYTES)))
                expected = proof(theirs, nonce)
                if not hmac.compare_digest(await self._read(len(expected)), expected):
                    raise WireError("the other side has a different fleet secret")
        except BaseException:
            self.close()
            raise


async def connect(host: str, port: int, secret: str) -> Connection[FromWorker]:
    """Open a connection to a worker. Every failure, a timeout included, is an `OSError`."""
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            reader, writer = await asyncio.open_connection(host, port)
    except UnicodeError as error:
        raise WireError("its address is not valid") from error
    connection: Connection[FromWorker] = Connection(reader, writer, msgspec.msgpack.Decoder(FromWorker))
    await connection._authenticate(secret, b"client", b"worker")
    return connection


async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str) -> Connection[ToWorker]:
    """The worker's side of `connect`. It ends once the other side, cut off or frozen, has long taken nothing."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux has it
        stream = writer.get_extra_info("socket")
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNHEARD_SECONDS)
    connection: Connection[ToWorker] = Connection(reader, writer, msgspec.msgpack.Decoder(ToWorker))
    await connection._authenticate(secret, b"worker", b"client")
    return connection
