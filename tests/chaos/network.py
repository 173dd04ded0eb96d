"""Hosts on one machine: a network namespace for each, joined by a bridge in one more.

Nothing is added to the machine's own namespace, so deleting ours leaves no trace.
"""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from itertools import count

NEEDS = "network namespaces need Linux, root and iproute2"
_NOBODY = "10.213.0.254"
_LOST = 100  # a routing table


def available():
    return os.geteuid() == 0 and shutil.which("ip") is not None


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Network:
    def __init__(self, hosts):
        self.addresses = {host: f"10.213.0.{number}" for number, host in enumerate(hosts, 1)}
        self._prefix = f"kvferry-{secrets.token_hex(3)}-"
        self._rules = count()

    def __enter__(self):
        with ExitStack() as made:
            for host in ("switch", *self.addresses):
                _ip("netns", "add", self._prefix + host)
                made.callback(_ip, "netns", "delete", self._prefix + host)
            self._on("switch", "link add bridge0 up type bridge")
            for host, address in self.addresses.items():
                self._on("switch", f"link add {host} type veth peer name eth0 netns {self._prefix}{host}")
                self._on("switch", f"link set {host} master bridge0 up")
                self._on(host, f"address add {address}/24 dev eth0")
                self._on(host, "link set eth0 addrgenmode none")  # IPv6 would be a way around a cut
                self._on(host, "link set eth0 up")
                self._on(host, "link set lo up")
                self._on(host, f"neighbour add {_NOBODY} lladdr 02:00:00:00:00:00 nud permanent dev eth0")
                self._on(host, f"route add default via {_NOBODY} table {_LOST}")
            self._made = made.pop_all()
        return self

    def __exit__(self, *_):
        self._made.close()

    def inside(self, host, *command):
        """A command line that becomes `command` on `host`, with the same process id."""
        return ["ip", "netns", "exec", self._prefix + host, *map(str, command)]

    @contextmanager
    def cut(self, one, other, *, but_port=None):
        """Packets between the two vanish, with no error to either, since they go to a router that does not exist."""
        with ExitStack() as made:
            for host, peer in ((one, other), (other, one)):
                to = f"to {self.addresses[peer]}"
                rules = [f"{to} lookup {_LOST}"]
                if but_port:
                    rules += [f"{to} ipproto tcp {end} {but_port} lookup main" for end in ("sport", "dport")]
                base = 20_000 if but_port else 10_000  # full cuts are tried first, and then the newest rules
                for rule in (f"priority {base - next(self._rules)} {rule}" for rule in rules):
                    self._on(host, f"rule add {rule}")
                    made.callback(self._on, host, f"rule delete {rule}")
            yield

    def _on(self, host, command):
        _ip("-netns", self._prefix + host, *command.split())
