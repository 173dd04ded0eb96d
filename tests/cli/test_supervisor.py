"""Restarts, on shells that stand in for workers."""

import asyncio
import os
from functools import partial

import pytest

from kvferry import supervisor as module
from kvferry.children import Children
from kvferry.supervisor import MAX_FAILED_STARTS, Post, Supervisor, pause_seconds
from kvferry_protocol.errors import SetupError


class Shells:
    """Each post runs the script in the file of its name, and is up once that has made `NAME.up`."""

    def __init__(self, children, folder):
        self.said = []
        self.supervisor = Supervisor(self.said.append)
        self._children, self._folder = children, folder

    def script(self, name, text="touch $0.up; exec sleep 600"):
        (self._folder / name).write_text(text)

    async def add(self, name):
        self.script(name)
        up = self._folder / f"{name}.up"
        post = Post(name, partial(self._children.start, ["/bin/sh", str(self._folder / name)], os.environ), up.exists)
        await self.supervisor.add(post)
        await until(up.exists)
        return post

    def kill(self, post):
        (self._folder / f"{post.name}.up").unlink()
        self.supervisor.children[post].process.kill()

    def count(self, text):
        return sum(text in line for line in self.said)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
async def shells(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(module, "POLL_SECONDS", 0.01)
    async with Children(print) as children:
        shells = Shells(children, tmp_path)
        shells.posts = {name: await shells.add(name) for name in ("gateway", "decode", "prefill")}
        shells.watching = asyncio.create_task(shells.supervisor.watch())
        yield shells
        shells.watching.cancel()
        await shells.supervisor.stop(shells.posts, 0)


def test_pauses_start_at_nothing_and_double_up_to_a_limit():
    assert [pause_seconds(deaths) for deaths in (0, 1, 2, 3, 7, 10**6)] == [0, 0.25, 0.5, 1, 10, 10]


async def test_a_worker_that_starts_is_never_given_up_on_but_waits_longer_each_time(shells):
    for deaths in range(1, MAX_FAILED_STARTS + 2):
        shells.kill(shells.posts["decode"])
        await until(lambda: shells.count("decode is back") == deaths)  # noqa: B023
    pauses = [line.partition("Restarting it")[2] for line in shells.said if "stopped" in line]
    assert pauses == [".", " in 0.001 s.", " in 0.002 s.", " in 0.004 s."]


async def test_a_worker_is_restarted_although_a_child_of_its_own_lives_on(shells):
    shells.script("decode", "sleep 600 & touch $0.up; wait")
    for deaths in (1, 2):
        shells.kill(shells.posts["decode"])
        await until(lambda: shells.count("decode is back") == deaths)  # noqa: B023
    assert not shells.watching.done()


async def test_workers_that_cannot_start_are_given_up_on_and_only_the_last_decode_ends_the_fleet(shells):
    for name in ("prefill", "decode"):
        shells.script(name, "echo 'kvferry: error: the weights are gone'; exit 1")
    shells.kill(shells.posts["prefill"])
    await until(lambda: shells.count("the weights are gone. Serving on without it"))
    assert shells.count("Restarting it") == MAX_FAILED_STARTS and not shells.watching.done()

    shells.kill(shells.posts["decode"])
    with pytest.raises(SetupError, match="decode failed to start 3 times in a row: the weights are gone"):
        await shells.watching


async def test_workers_are_restarted_while_the_gateway_stops_and_a_deaf_one_is_then_killed(shells):
    shells.script("decode", "trap '' TERM; touch $0.up; exec sleep 600")
    shells.watching.cancel()
    await shells.supervisor.stop({"gateway"}, None)
    shells.kill(shells.posts["decode"])
    await until(lambda: shells.count("decode is back"))

    await shells.supervisor.stop({"decode"}, 0.05)
    assert shells.supervisor.children[shells.posts["decode"]].process.returncode == -9
    assert shells.count("Restarting it") == 1
