"""A decode worker fetches a prompt's pages, computes what is left of it, and samples every token of the answer. Every
running stream waits on each of its steps, so they are small."""

from __future__ import annotations

import socket

from kvferry_engine.loading import Policy
from kvferry_engine.process import run_worker
from kvferry_engine.sizing import StepLimits
from kvferry_protocol.settings import WorkerSettings

POLICY = Policy("decode", on_cpu=StepLimits(tokens=256, seats=64), on_gpu=StepLimits(tokens=2048, seats=256))


def main(settings: WorkerSettings, listener: socket.socket | None = None) -> None:
    run_worker(settings, POLICY, listener)
