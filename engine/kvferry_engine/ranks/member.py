"""What a rank other than 0 does from its start: read its brief, join the group, and run what rank 0 named."""

from __future__ import annotations

import os
import pkgutil
import sys
from contextlib import suppress

import msgspec

from kvferry_engine.loading import Policy
from kvferry_engine.ranks.group import Brief, Group
from kvferry_engine.ranks.link import Link
from kvferry_engine.ranks.watch import LeaderWatch
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import configure_logging
from kvferry_protocol.settings import WorkerSettings


def main(lifeline: Link) -> None:
    try:
        brief = msgspec.msgpack.decode(lifeline.recv_bytes(), type=Brief)
        settings, policy = WorkerSettings(**brief.settings), msgspec.convert(brief.policy, Policy)
        # A follower's news is the same as rank 0's.
        configure_logging(
            f"{policy.role}/{brief.rank}", settings.log_level if settings.enable_dp_attention else "error"
        )
        entry = pkgutil.resolve_name(brief.entry)
        watch = LeaderWatch(lifeline, brief.own_process)
        entry(settings, policy, Group(settings, brief, watch, [[Link(fd) for fd in brief.links]]))
    except SetupError as error:
        with suppress(OSError):
            lifeline.send_bytes(str(error).encode())
    except EOFError:
        pass  # rank 0 is gone
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)  # an orderly exit would wait for threads that are inside a collective
