"""A gateway, Redis and workers as real processes, each on a host of its own, and what can be seen of them."""

import asyncio
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager, suppress

import httpx
import redis

from tests.chaos.network import Network

PATIENCE_SECONDS = 240  # only so that a hang ends
WORKER_PORT = 8100
_ROUTE = re.compile(r"request ([\w-]+) goes to decode ([\w-]+), prefill ([\w-]+)")


def run(main):
    """Like `asyncio.run`, but SIGTERM also lets a cluster clean up."""

    async def guarded():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        return await main

    return asyncio.run(guarded())


@asynccontextmanager
async def cluster_of(model, folder, *flags, prefills, decodes):
    """`flags` are for the workers. Each host's log goes to `folder`."""
    workers = [f"prefill{number}" for number in range(prefills)] + [f"decode{number}" for number in range(decodes)]
    with Network(["gateway", "redis", *workers]) as network, ExitStack() as stack:
        # A socket stays in the namespace where it was made, so the gateway is reached without a link to ours.
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url, limits = f"http://127.0.0.1:{listener.getsockname()[1]}", httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=url, timeout=PATIENCE_SECONDS, limits=limits, trust_env=False) as http:
            cluster = Cluster(network, workers, model, folder, flags, listener, http)
            stack.callback(cluster.close)
            for host in ("redis", "gateway", *workers):
                cluster.start(host)
            await cluster.settled()
            yield cluster


class Cluster:
    def __init__(self, network, workers, model, folder, flags, listener, http):
        self.network, self.workers, self.folder, self.http = network, workers, folder, http
        self.redis = redis.Redis(unix_socket_path=str(folder / "redis"))
        self._model, self._flags, self._listener = model, flags, listener
        self._processes = {}  # those that should be alive
        self._ending = []
        self._hosts = {}  # by worker id
        self._routes, self._log_read = {}, 0
        # Tests that run workers in this process have confined UCX to loopback.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("KVFERRY_", "UCX_"))}
        self._environment = inherited | {
            "KVFERRY_FLEET_SECRET": secrets.token_hex(16),
            "KVFERRY_REDIS_URL": f"redis://{network.addresses['redis']}:6379",
            "UCX_TLS": "tcp",  # as between machines; shared memory would cross every cut
        }

    @property
    def ids(self):
        """The id of each host's latest worker."""
        return {host: worker_id for worker_id, host in self._hosts.items()}

    def start(self, host):
        """A host's new process has the address and port of its last."""
        passed = [self._listener.fileno()] if host == "gateway" else []
        with (self.folder / f"{host}.log").open("ab") as log:
            self._processes[host] = subprocess.Popen(
                self.network.inside(host, *self._command(host)),
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=passed,
                start_new_session=True,
            )

    def signal(self, host, number):
        self._processes[host].send_signal(number)

    async def end(self, host, number):
        """Signal a process, and return its exit status."""
        process = self._processes.pop(host)
        self._ending.append(process)
        process.send_signal(number)
        async for _ in self.waiting(f"{host} to exit"):
            if process.poll() is not None:
                return process.returncode

    def close(self):
        for process in (*self._processes.values(), *self._ending):
            process.kill()
            process.wait()
        self.redis.close()

    async def waiting(self, what, seconds=0.2):
        """Yields now and then, and fails if that goes on for too long or a process dies unasked."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for host, process in self._processes.items():
                assert process.poll() is None, f"{host} exited with {process.returncode}:\n{self.log(host)[-3000:]}"
            yield
            await asyncio.sleep(seconds)
        raise AssertionError(f"gave up waiting for {what}; the fleet is {await self.fleet()}")

    async def fleet(self):
        """The workers that the gateway has, by host."""
        hosts = {address: host for host, address in self.network.addresses.items()}
        workers = (await self.http.get("/fleet")).raise_for_status().json()["workers"]
        self._hosts |= {worker["id"]: hosts[worker["host"]] for worker in workers}
        return {hosts[worker["host"]]: worker for worker in workers}

    async def joined(self, host, other_than=None):
        async for _ in self.waiting(f"{host} to join", 0.5):
            if (worker := (await self.fleet()).get(host)) and worker["id"] != other_than:
                return

    async def redis_started(self):
        async for _ in self.waiting("Redis to start"):
            with suppress(redis.ConnectionError):
                return self.redis.ping()

    async def settled(self, without=None):
        """The fleet, once it is whole and idle with no page pinned. Quarantined room counts as pinned."""
        async for _ in self.waiting("every worker to be idle with no page pinned", 0.5):
            fleet = {host: worker for host, worker in (await self.fleet()).items() if host != without}
            busy = any(worker[field] for worker in fleet.values() for field in ("running", "waiting", "pinned_pages"))
            if fleet.keys() == set(self.workers) - {without} and not busy:
                return fleet

    async def continuations(self):
        metrics = (await self.http.get("/metrics")).raise_for_status().text
        return int(float(re.search(r"^kvferry:request_continuations_total\S* (\S+)", metrics, re.MULTILINE)[1]))

    def routes(self):
        """By request id, the host of each role where the gateway last sent it. Only its debug log tells."""
        with (self.folder / "gateway.log").open("rb") as log:
            log.seek(self._log_read)
            lines = log.read().rpartition(b"\n")[0]
        self._log_read += len(lines)
        for request_id, decode, prefill in _ROUTE.findall(lines.decode()):
            self._routes[request_id] = {"decode": self._hosts.get(decode), "prefill": self._hosts.get(prefill)}
        return self._routes

    def log(self, host):
        return (self.folder / f"{host}.log").read_text(errors="replace")

    def _command(self, host):
        addresses = self.network.addresses
        if host == "redis":
            program = shutil.which("redis-server") or shutil.which("valkey-server")
            places = ["--bind", addresses[host], "--unixsocket", self.folder / "redis", "--dir", self.folder]
            return [program, *places, "--protected-mode", "no", "--save", ""]
        kvferry = [sys.executable, "-m", "kvferry", host.rstrip("0123456789"), "--model", self._model]
        if host == "gateway":
            workers = [f"--workers={addresses[worker]}:{WORKER_PORT}" for worker in self.workers]
            flags = f"--listener-fd {self._listener.fileno()} --disaggregate always --log-level debug"
            return [*kvferry, *workers, *flags.split()]
        place = ["--host", addresses[host], "--port", WORKER_PORT, "--core-table", self.folder / "cores"]
        return [*kvferry, *place, "--device", "cpu", *self._flags]
