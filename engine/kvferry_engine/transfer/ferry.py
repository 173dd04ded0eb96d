"""The parts with which a worker lends and fetches pages."""

from __future__ import annotations

from dataclasses import dataclass

from kvferry_engine.transfer.agent import Agent
from kvferry_engine.transfer.fetcher import Fetcher
from kvferry_engine.transfer.holder import Holder
from kvferry_engine.transfer.slab import Slab


@dataclass(frozen=True, slots=True)
class Ferry:
    slab: Slab
    agent: Agent
    holder: Holder
    fetcher: Fetcher
