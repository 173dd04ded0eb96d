import asyncio
import random
import tracemalloc

import pytest

from kvferry_protocol import directory
from kvferry_protocol.directory import PLACE_MASK, PLACES, Follower, Publisher, stream_name
from kvferry_protocol.errors import SetupError
from tests.gateway.waiting import until
from tests.redis_server import RedisServer


def page(number):
    return (number * 16).to_bytes(17, "little")


class Holder:
    """A worker's pages and their publisher."""

    def __init__(self, url, worker_id, numbers=()):
        self.pages = dict.fromkeys(map(page, numbers), "device")
        self.snapshots = 0
        self.publisher = Publisher(url, worker_id, self.snapshot)

    def snapshot(self):
        self.snapshots += 1
        return list(self.pages.items())

    def toggle(self, numbers):
        for page_id in map(page, numbers):
            self.place(page_id, None if page_id in self.pages else "device")

    def place(self, page_id, tier):
        self.pages[page_id] = tier
        if tier is None:
            del self.pages[page_id]
        self.publisher.placed(page_id, tier)


def follow(follower, worker_id):
    pages, tiers = {}, list(PLACES)

    def apply(update):
        if update.reset:
            pages.clear()
        for record in update.records.tolist():
            pages[page(record // 16)] = tiers[record & PLACE_MASK]
            if not record & PLACE_MASK:
                del pages[page(record // 16)]

    follower.follow(worker_id, apply)
    return pages


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    for name, seconds in {"BATCH": 0.002, "HEARTBEAT": 0.05, "RETRY": 0.02, "TIMEOUT": 1}.items():
        monkeypatch.setattr(directory, f"{name}_SECONDS", seconds)


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def start(server):
    tasks = []

    def start(runner):
        tasks.append(asyncio.create_task(runner.run()))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(isinstance(result, asyncio.CancelledError) for result in results)


@pytest.fixture
async def pair(server, start):
    """A holder, and a follower's copy of its pages."""
    holder, follower = Holder(server.url, "a", range(10)), Follower(server.url)
    start(holder.publisher)
    start(follower)
    copy = follow(follower, "a")
    await until(lambda: copy == holder.pages)
    return holder, copy


async def test_changes_travel_without_a_new_snapshot(pair):
    holder, copy = pair
    holder.toggle([3, 4, 20, 21, 21, 4])
    await until(lambda: copy == holder.pages)
    assert holder.snapshots == 1


async def test_a_page_moves_between_tiers_and_news_may_be_repeated(pair):
    holder, copy = pair
    for tier in ("host", "host", "disk", None, None, "device"):
        holder.place(page(3), tier)
        await until(lambda: copy == holder.pages)


async def test_the_worker_goes_on_during_a_snapshot_and_its_changes_are_kept(server, start, monkeypatch):
    monkeypatch.setattr(directory, "_ENTRY_PAGES", 10)
    holder, follower = Holder(server.url, "a", range(1000)), Follower(server.url)
    start(holder.publisher)
    while not holder.snapshots:
        await asyncio.sleep(0)
    for number in range(50):
        holder.toggle([number, 999 - number, 2000 + number])
        await asyncio.sleep(0)
    assert not server.client.keys()
    start(follower)
    copy = follow(follower, "a")
    await until(lambda: copy == holder.pages)
    assert holder.snapshots == 1


async def test_a_late_follower_catches_up_with_each_worker_separately(server, start):
    large, small = Holder(server.url, "large", range(60_000)), Holder(server.url, "small", [1])
    start(large.publisher)
    start(small.publisher)
    await until(lambda: len(server.client.keys()) == 2)
    large.toggle([0, 400_000])
    follower = Follower(server.url)
    start(follower)
    large_copy = follow(follower, "large")
    await until(lambda: large_copy == large.pages)
    small_copy = follow(follower, "small")
    await until(lambda: small_copy == small.pages)

    follower.forget("small")
    small.toggle([2])
    await until(lambda: server.client.xlen(stream_name("small")) == 3)
    large.toggle([1])
    await until(lambda: large_copy == large.pages)
    assert small_copy == {page(1): "device"}


async def test_a_publisher_and_a_follower_stop_whenever_they_are_cancelled(server):
    for turns in range(100):
        follower = Follower(server.url)
        follow(follower, "absent")
        tasks = [asyncio.create_task(runner.run()) for runner in (Holder(server.url, "a").publisher, follower)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        _, running = await asyncio.wait(tasks, timeout=30)
        assert not running


async def test_redis_holds_little_more_than_the_worker_however_much_it_churns(server, pair):
    holder, copy = pair
    rng = random.Random(0)
    for _ in range(150):
        holder.toggle(rng.sample(range(2000), 1000))
        await asyncio.sleep(0.004)
        assert server.client.memory_usage(stream_name("a"), samples=0) < 200_000  # 1.2 MB of changes are made
    await until(lambda: copy == holder.pages)


async def test_an_idle_worker_republishes_into_an_emptied_redis(server, pair):
    entries = server.client.xlen(stream_name("a"))
    server.client.flushall()
    await until(lambda: server.client.xlen(stream_name("a")) == entries)


@pytest.mark.parametrize("from_old_copy", [False, True])
async def test_the_directory_recovers_when_redis_restarts(server, pair, from_old_copy):
    holder, copy = pair
    if from_old_copy:
        server.client.save()
    holder.toggle([1, 50])
    await until(lambda: copy == holder.pages)
    server.kill()
    holder.toggle([2, 51])
    server.start()
    await until(lambda: copy == holder.pages and holder.snapshots > 1)


async def test_an_absent_redis_costs_no_snapshots(server, start, caplog):
    server.kill()
    holder = Holder(server.url, "a", range(5))
    start(holder.publisher)
    await until(lambda: "without Redis" in caplog.text)
    assert holder.snapshots == 0
    server.start()
    await until(lambda: server.client.exists(stream_name("a")))


async def test_a_frozen_redis_costs_bounded_memory(server, pair, monkeypatch):
    holder, copy = pair
    monkeypatch.setattr(directory, "MAX_PENDING_PAGES", 1000)
    server.freeze()
    tracemalloc.start()
    for number in range(100, 50_000):
        holder.toggle([number, number])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 500_000
    holder.toggle([0, 60])
    await asyncio.sleep(0.1)
    server.thaw()
    await until(lambda: copy == holder.pages)


async def test_entries_expire_once_the_heartbeat_stops(server, start, monkeypatch):
    monkeypatch.setattr(directory, "EXPIRY_SECONDS", 1)
    publishing = start(Holder(server.url, "a", [1]).publisher)
    await until(lambda: server.client.keys() == [b"kvferry:v2:pages:a"])
    publishing.cancel()
    await until(lambda: not server.client.keys())


def test_a_malformed_url_is_refused_without_showing_its_password():
    with pytest.raises(SetupError, match="--redis-url") as caught:
        Follower("redis://:hunter2@host:port")
    assert "hunter2" not in str(caught.value)


async def test_a_follower_says_once_that_a_long_outage_has_made_its_news_old(server, start, monkeypatch):
    follower, updates = Follower(server.url), []
    start(Holder(server.url, "a", range(10)).publisher)
    start(follower)
    follower.follow("a", updates.append)
    await until(lambda: any(len(update.records) for update in updates))
    monkeypatch.setattr(directory, "EXPIRY_SECONDS", 0)
    server.kill()
    await until(lambda: updates[-1].lapsed)
    await asyncio.sleep(0.1)
    assert sum(update.lapsed for update in updates) == 1


async def test_a_malformed_entry_does_not_stop_a_follower(server, start):
    follower = Follower(server.url)
    start(follower)
    pages = follow(follower, "a")
    for data in (b"odd", (16 | PLACES["device"]).to_bytes(8, "little")):
        server.client.xadd(stream_name("a"), {"pages": data})
    await until(lambda: pages == {page(1): "device"})
