"""The faults, and when they strike: only where a request is in flight, and never at the last sound decode worker."""

import asyncio
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

from tests.chaos.cluster import WORKER_PORT

# In an order that lets a short run have one of each sort.
KINDS = (
    "flush redis",
    "stall decode from prefill",  # leases get through and NIXL does not, so reads hang and their room is quarantined
    "freeze decode",
    "kill redis",
    "kill decode",
    "drain prefill",
    "cut decode from gateway",
    "cut decode from prefill",
    "kill prefill",
    "drain decode",
    "cut decode from redis",
    "freeze prefill",
    "cut prefill from gateway",
    "cut gateway from redis",
)
_LONG_SECONDS = 12  # past every timeout and lease


@dataclass
class Strike:
    kind: str
    hosts: list
    requests: int  # in flight there


class Faults:
    def __init__(self, cluster, client, seed, say):
        self.struck = []
        self._cluster, self._client, self._say = cluster, client, say
        self._seed = seed
        self._harmed = set()  # hosts that have yet to recover

    async def run(self, count, share, gap_seconds):
        """Strike `count` times with `share` requests around each, and return once everything has recovered."""
        rng, kinds = random.Random(self._seed), list(KINDS)
        while len(kinds) < count:
            kinds += rng.sample(KINDS, len(KINDS))
        async with asyncio.TaskGroup() as tasks:
            for number, kind in enumerate(kinds[:count]):
                brief = number >= len(KINDS) and rng.random() < 0.3  # over before anyone gives up on it
                seconds, delay = rng.uniform(1, 4) if brief else _LONG_SECONDS, rng.uniform(0, 0.1)
                strike = await self._aim(kind, (share + 1) // 2, delay)
                self.struck.append(strike)
                tasks.create_task(self._strike(strike, seconds))
                await asyncio.sleep(0)
                self._say(f"fault {number + 1}: {kind} ({', '.join(strike.hosts)}), {strike.requests} in flight")
                for _ in range(share // 2):
                    self._client.send()
                    await asyncio.sleep(gap_seconds / (share // 2))

    async def _aim(self, kind, burst, delay):
        """Send requests until some are where this fault can hit them."""
        roles = _roles(kind)
        async for _ in self._cluster.waiting(f"a turn to {kind}"):
            if self._affordable(kind):
                break
        sent_at = 0
        async for _ in self._cluster.waiting(f"work to hit with {kind}", 0.005):
            if time.monotonic() - sent_at > 2:
                for _ in range(burst):
                    self._client.send()
                sent_at = time.monotonic()
                await asyncio.sleep(0 if "prefill" in roles else delay)
            routes = self._cluster.routes()
            requests = self._client.before_first_token if "prefill" in roles else self._client.open
            places = Counter(tuple(routes[id].get(role, role) for role in roles) for id in requests & routes.keys())
            for hosts, count in places.most_common():
                if None not in hosts and self._harmed.isdisjoint(hosts):
                    return Strike(kind, list(hosts), count)

    def _affordable(self, kind):
        """Whether there is something sound to hit, and a decode worker would be left."""
        hosts = {"gateway", "redis", *self._cluster.workers} - self._harmed
        sound, roles = Counter(host.rstrip("0123456789") for host in hosts), _roles(kind)
        if _disables(kind) and roles[0] == "decode":
            sound["decode"] -= 1
        return all(sound[role] > 0 for role in roles)

    async def _strike(self, strike, seconds):
        cluster, action, host = self._cluster, strike.kind.split()[0], strike.hosts[0]
        replaced = None
        if disables := _disables(strike.kind):
            self._harmed.add(host)
        if action == "flush":
            cluster.redis.flushall()
        elif action in ("cut", "stall"):
            with cluster.network.cut(*strike.hosts, but_port=WORKER_PORT if action == "stall" else None):
                await asyncio.sleep(seconds)
        elif action == "freeze":
            cluster.signal(host, signal.SIGSTOP)
            await asyncio.sleep(seconds)
            cluster.signal(host, signal.SIGCONT)
        else:
            replaced = cluster.ids.get(host)
            status = await cluster.end(host, signal.SIGKILL if action == "kill" else signal.SIGTERM)
            assert action == "kill" or status == 0, f"{host} exited with {status} after SIGTERM"
            await asyncio.sleep(seconds if host == "redis" else 0)
            cluster.start(host)
        if disables:
            await (cluster.redis_started() if host == "redis" else cluster.joined(host, other_than=replaced))
            self._harmed.remove(host)


def _roles(kind):
    return kind.replace(" from", "").split()[1:]


def _disables(kind):
    """Whether its first host is of no use until it has recovered."""
    return kind.startswith(("kill", "drain", "freeze")) or kind.endswith("from gateway")
