"""What is read back from Redis, from disk and from settings may be anything."""

import asyncio
import contextlib

import numpy as np

from kvferry_engine.tiers.page_files import read_page, write_page
from kvferry_gateway.index import Index
from kvferry_protocol.directory import Follower, page_records, stream_name
from kvferry_protocol.keys import page_id
from kvferry_protocol.reach import Full
from kvferry_protocol.sizes import format_size, parse_size
from tests.fuzz.making import damaged
from tests.gateway.waiting import until
from tests.redis_server import RedisServer


async def test_odd_directory_entries_last_only_until_the_next_snapshot(rng, cases):
    keys = [rng.randbytes(16) for _ in range(40)]
    good = page_records({page_id(key, 0): "device" for key in keys}).tobytes()
    index, seen = Index([Full()], 16), []
    worker = index.add(1000)

    def apply(update):
        worker.apply(update)
        assert 0 <= index.match(keys).pages[0] <= len(keys)
        seen.append(update)

    with RedisServer() as server:
        for _ in cases(100):
            record = rng.randbytes(8)
            extremes = np.array([0, -1, 1, 15, 2**63 - 1, -(2**63)]).tobytes()
            pages = rng.choice([damaged(good, rng), rng.randbytes(rng.randrange(4000)), record * 200, extremes, good])
            fields = {rng.choice([b"pages"] * 6 + [b"reset", b"\xff"]): pages}
            server.client.xadd(stream_name("w"), fields | ({b"reset": b""} if rng.random() < 0.02 else {}))
        entries = server.client.xlen(stream_name("w"))
        server.client.xadd(stream_name("w"), {b"reset": b"", b"pages": good})
        follower = Follower(server.url)
        follower.follow("w", apply)
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(follower.run())
            await until(lambda: len(seen) > entries)
            following.cancel()
    assert (index.match(keys).pages[0], worker.published_pages) == (len(keys), len(keys))


def test_a_damaged_page_file_is_never_taken_for_the_page(tmp_path, rng, cases):
    page, payload = rng.randbytes(17), rng.randbytes(64)
    write_page(tmp_path, page, [memoryview(payload)])
    whole = (tmp_path / page.hex()).read_bytes()
    for _ in cases(200):
        (tmp_path / page.hex()).write_bytes(data := damaged(whole, rng))
        parts = [memoryview(bytearray(32)) for _ in range(2)]
        assert (read := read_page(tmp_path, page, parts)) == data.startswith(whole)
        assert not read or b"".join(parts) == payload


def test_any_text_is_a_size_or_a_value_error(rng, cases):
    pieces = [*"0179.kKMgTiIbB -e\n", "9" * 30, "\u0663", "\u212a", "\u0131", "\u0130", "nan"]
    for _ in cases(5000):
        with contextlib.suppress(ValueError):
            size = parse_size("".join(rng.choices(pieces, k=rng.randint(0, 5))))
            assert isinstance(size, int)
            assert size >= 0
        size = rng.randrange(2 ** rng.randint(1, 50))
        assert size <= parse_size(format_size(size)) + 1 <= size * 1.11 + 1
