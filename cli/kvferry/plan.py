"""Decides what `kvferry serve` runs: which processes, with which settings, on which GPUs. Nothing here does I/O."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, SecretStr

from kvferry import flags
from kvferry_protocol.settings import DiskSettings, EngineSettings, GatewaySettings, Secret, Settings, WorkerSettings

LOOPBACK = "127.0.0.1"
ERROR_PREFIX = "kvferry: error: "  # how a command's last words begin, and how the launcher knows a child's


def new_secret() -> SecretStr:
    return SecretStr(secrets.token_hex(24))


class ServeSettings(DiskSettings, EngineSettings, GatewaySettings):
    chosen_by_launcher: ClassVar[set[str]] = {"workers", "fleet_secret"}

    workers: list[str] = Field([])
    fleet_secret: Secret = Field(default_factory=new_secret)
    prefill: int = Field(1, ge=0, le=64, description="How many prefill workers; 0 lets decode do both phases.")
    decode: int = Field(1, ge=1, le=64, description="How many decode workers.")
    core_table: str | None = Field(
        None, description="A file through which several fleets on this machine share its cores. Default: its own."
    )

    @property
    def roles(self) -> list[str]:
        return ["decode"] * self.decode + ["prefill"] * self.prefill


@dataclass(frozen=True)
class Member:
    """One process of the fleet. It is configured by variables alone, since anyone can read a command line."""

    command: str
    env: dict[str, str] = field(repr=False)


def plan_gateway(settings: ServeSettings, worker_ports: Sequence[int]) -> Member:
    workers = [f"{LOOPBACK}:{port}" for port in worker_ports]
    return Member("gateway", _variables(GatewaySettings, settings, workers=workers))


def plan_workers(settings: ServeSettings, ports: Sequence[int], gpus: Sequence[str], core_table: Path) -> list[Member]:
    """Workers take the GPUs in turn. Where none are known, they all share whatever device they find."""
    roles = settings.roles
    places = [gpus[index % len(gpus)] if gpus else None for index in range(len(roles))]
    members = []
    for role, port, place in zip(roles, ports, places, strict=True):
        env = _variables(
            WorkerSettings,
            settings,
            host=LOOPBACK,
            port=port,
            local_workers=len(roles),
            device_workers=places.count(place),
            core_table=settings.core_table or str(core_table),
        )
        if place is not None:
            env["CUDA_VISIBLE_DEVICES"] = place
        members.append(Member(role, env))
    return members


def _variables(model: type[Settings], settings: ServeSettings, **own: Any) -> dict[str, str]:
    return flags.variables({name: value for name, value in settings if name in model.model_fields} | own)
