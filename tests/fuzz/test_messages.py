"""Whatever arrives on a connection, a worker and a gateway answer it, refuse it or hang up, and go on serving."""

import asyncio
import contextlib
import socket

import msgspec
import pytest

from kvferry_protocol import wire
from kvferry_protocol.keys import page_id, page_keys, root_key
from kvferry_protocol.messages import (
    Accepted,
    Announce,
    Cancel,
    Failed,
    Fill,
    FromWorker,
    Generate,
    Grant,
    Lease,
    Output,
    Released,
    Rows,
    Scored,
    Source,
    Started,
    Status,
    Tokens,
    ToWorker,
)
from tests.engine import harness
from tests.fuzz.making import damaged, odd
from tests.gateway.scripted import SECRET
from tests.gateway.waiting import until
from tests.tiny_models import save_tiny_model

GRAMMARS = [None] * 20 + ["", "{", "null", "[" * 5000, '{"type": "regex", "pattern": "a+"}', '{"type": "token"}']


def framed(message):
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4) + body


@pytest.mark.parametrize("kind", [ToWorker, FromWorker], ids=["to_worker", "from_worker"])
async def test_damaged_frames_give_messages_or_a_wire_error(kind, rng, cases):
    frames, decoder = [framed(odd(kind, rng)) for _ in range(60)], msgspec.msgpack.Decoder(kind)
    deep = b"\x82\xa1x" + b"\x91" * 100_000 + b"\x00\xa4type\xa6Cancel"
    frames.append(len(deep).to_bytes(4) + deep)
    for _ in cases(1500):
        reader = asyncio.StreamReader()
        reader.feed_data(damaged(b"".join(rng.choices(frames, k=3)), rng))
        reader.feed_eof()
        connection = wire.Connection(reader, None, decoder)
        with pytest.raises(wire.WireError):
            while True:
                assert isinstance(await connection.receive(), kind)


async def test_no_handshake_passes_without_the_secret(rng, cases):
    outcomes = asyncio.Queue()

    async def admit(reader, writer):
        with contextlib.closing(writer):
            outcomes.put_nowait(*await asyncio.gather(wire.accept(reader, writer, SECRET), return_exceptions=True))

    async with await asyncio.start_server(admit, "127.0.0.1") as server:
        for _ in cases(100):
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            with contextlib.closing(writer):
                # Its own greeting and challenge, and then its own proof, are the likeliest things to get through.
                opening = await reader.readexactly(24)
                writer.write(opening)
                proof = await reader.readexactly(32) if rng.random() < 0.5 else b""
                writer.write(rng.choice([proof, damaged(proof, rng), damaged(opening, rng)]))
                writer.write_eof()
                assert isinstance(await outcomes.get(), wire.WireError)
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            with contextlib.closing(writer):
                writer.write(damaged(opening + proof, rng))
                writer.write_eof()
                assert isinstance(await outcomes.get(), wire.WireError)


async def test_workers_outlive_odd_messages_with_no_page_pinned(tmp_path, rng, cases):
    save_tiny_model(tmp_path, vocab_size=512)
    prompt = list(range(3, 103))
    async with (
        harness.worker(tmp_path, "decode", max_model_len=128) as decoding,
        harness.worker(tmp_path, "prefill", max_model_len=128) as filling,
    ):
        expected = (await decoding.generate(prompt, 4)).tokens
        keys = page_keys(root_key(decoding.worker.announcement.fingerprint, b""), prompt, 16)
        with socket.socket() as refusing:  # sources are only ever this test's own ports
            refusing.bind(("127.0.0.1", 0))
            ports = [decoding.source.port, filling.source.port, refusing.getsockname()[1]]

            def source():
                worker_id = rng.choice([decoding.worker.id, filling.worker.id, "gone"])
                return Source(worker_id, "127.0.0.1", rng.choice(ports), rng.choice([None, 0, 1, 6, 2**31 - 1]))

            def tokens():
                return [*(prompt * 2)[: rng.choice([1, 15, 16, 99, 126, 127])], rng.choice([0, 5, 511, 512])]

            def message():
                made = odd(
                    rng.choice([ToWorker, Generate, Generate]),
                    rng,
                    source=source,
                    tokens=tokens,
                    salt=lambda: rng.choice([b"", rng.randbytes(8)]),
                    grammar=lambda: rng.choice(GRAMMARS),
                )
                if isinstance(made, Lease) and rng.random() < 0.7:
                    made.pages = [page_id(key, rng.choice([0, 0, 0, 255])) for key in rng.choices(keys, k=3)]
                return made

            for _ in cases(12):
                client = rng.choice([decoding, filling])
                connection = await wire.connect("127.0.0.1", client.source.port, harness.SECRET)
                with contextlib.closing(connection), contextlib.suppress(wire.WireError):
                    for sent in [message() for _ in range(12)]:
                        connection.send(sent)
                        async with asyncio.timeout(60):
                            while isinstance(sent, Fill | Generate):
                                answer = await connection.receive()
                                if isinstance(answer, Accepted | Failed) and answer.id == sent.id:
                                    break
                        if isinstance(sent, Fill | Generate) and rng.random() < 0.7:
                            await asyncio.sleep(0.01)
                            connection.send(Cancel(sent.id))
        assert (await decoding.generate(prompt, 4, through=filling)).tokens == expected
        assert (await decoding.settle()).pinned_pages == (await filling.settle()).pinned_pages == 0


async def test_a_gateway_outlives_a_workers_odd_messages(start_gateway, decode, rng, cases):
    gateway = await start_gateway(decode)

    def replies(request):
        yield from [Accepted(request.id), Started(request.id, 0)][: rng.choice([0, 1, 2, 2])]
        for _ in range(rng.randrange(4)):
            kind = rng.choice([FromWorker, Tokens, Tokens, Status, Scored, Rows, Started])
            message = odd(kind, rng, id=lambda: request.id, draining=lambda: False, reason=lambda: "invalid")
            if isinstance(message, Grant | Released):
                message.id = 0
            yield message
        yield Accepted(request.id)
        yield Tokens([Output(request.id, [5], "length")])

    decode.instead = replies
    for _ in cases(40):
        fields = {"logprobs": rng.choice([None, 2]), "echo": rng.random() < 0.3, "n": rng.choice([1, 1, 2])}
        async with asyncio.timeout(30):
            reply = await gateway.complete(rng.choices(range(5, 999), k=40), **fields, headers={"connection": "close"})
        assert ("choices" if reply.is_success else "error") in reply.json()
    decode.instead = None
    assert (await gateway.complete("Hello")).is_success


async def test_a_gateway_outlives_odd_announcements(start_gateway, decode, start_worker, rng, cases):
    others = [await start_worker("decode") for _ in cases(8)]
    for number, other in enumerate(others):
        names = {"worker_id": f"odd{number}", "text_digest": "", "fingerprint": rng.choice(["weights-a", str(number)])}
        field = rng.choice([name for name in Announce.__struct_fields__ if name not in names])
        other.announce = msgspec.structs.replace(other.announce, **names, **{field: getattr(odd(Announce, rng), field)})
    others[0].announce.page_size, others[0].announce.fingerprint = 0, "no pages"
    others[1].announce.reaches, others[1].announce.fingerprint = [], "no groups"
    gateway = await start_gateway(workers=[worker.address for worker in (decode, *others)])
    await until(lambda: decode.id in gateway.service.fleet.workers and all(other._connections for other in others))
    for path in ("/health", "/metrics", "/fleet"):
        assert (await gateway.http.get(path)).is_success
    for other in others:
        other.die()
    await gateway.sees(decode)
    assert (await gateway.complete("Hello")).is_success
