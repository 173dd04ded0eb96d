"""How the ranks of one worker come to know each other's ports and pipes."""

from __future__ import annotations

import os
import secrets
import socket
from dataclasses import dataclass

from kvferry_engine.data_parallel.lockstep import Lockstep
from kvferry_engine.ranks.group import Group
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import WorkerSettings
from kvferry_protocol.sockets import bind

_LAST_PORT = 65535


def listen_beside(settings: WorkerSettings, rank: int) -> socket.socket:
    """The socket of a rank after the first. With port 0, any port will do."""
    port = settings.port and settings.port + rank
    if port > _LAST_PORT:
        raise SetupError(f"it would listen on --port plus {rank}, which is beyond {_LAST_PORT}; lower --port")
    return bind(settings.host, port, listen=False)


@dataclass(frozen=True, slots=True)
class Siblings:
    rank: int
    token: str  # the same on every rank, and new at every start
    ports: list[int]  # by rank
    lockstep: Lockstep

    @staticmethod
    def meet(group: Group, listener: socket.socket) -> Siblings:
        """Every rank calls this at the same time. The pipes have no names, so none outlives the worker."""
        rank, (pipe, writing) = group.ranks.rank, os.pipe()
        cards = group.gather([secrets.randbits(48), listener.getsockname()[1], os.getpid(), pipe])
        pipes = [os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR) for *_, pid, descriptor in cards]
        os.close(writing)
        return Siblings(rank, f"{cards[0][0]:012x}", [port for _, port, *_ in cards], Lockstep(rank, pipes))
