"""A prefill worker fills whole pages, which decode workers fetch chunk by chunk. No stream waits on its steps, so they
are as large as still pays."""

from __future__ import annotations

import socket

from kvferry_engine.loading import Policy
from kvferry_engine.process import run_worker
from kvferry_engine.sizing import StepLimits
from kvferry_protocol.settings import WorkerSettings

POLICY = Policy("prefill", on_cpu=StepLimits(tokens=512, seats=32), on_gpu=StepLimits(tokens=8192, seats=64))


def main(settings: WorkerSettings, listener: socket.socket | None = None) -> None:
    run_worker(settings, POLICY, listener)
