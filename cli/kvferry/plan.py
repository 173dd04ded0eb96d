"""Decides what `kvferry serve` runs: which processes, with which settings, on which GPUs. Nothing here does I/O."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, SecretStr

from kvferry import flags
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import DiskSettings, EngineSettings, GatewaySettings, Secret, Settings, WorkerSettings

LOOPBACK = "127.0.0.1"
GPU_VARIABLES = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"  # ROCm reads both, and prefers its own
ERROR_PREFIX = "kvferry: error: "  # how a command's last words begin, and how the launcher knows a child's


def new_secret() -> SecretStr:
    return SecretStr(secrets.token_hex(24))


class ServeSettings(DiskSettings, EngineSettings, GatewaySettings):
    chosen_by_launcher: ClassVar[set[str]] = {"workers", "fleet_secret"}

    workers: list[str] = Field([])
    fleet_secret: Secret = Field(default_factory=new_secret)
    prefill: int = Field(1, ge=0, le=64, description="How many prefill workers; 0 lets decode do both phases.")
    decode: int = Field(1, ge=1, le=64, description="How many decode workers.")
    prefill_tensor_parallel_size: int | None = Field(
        None, ge=1, le=64, description="How many devices a prefill worker has. Default: --tensor-parallel-size."
    )
    core_table: str | None = Field(
        None, description="A file through which several fleets on this machine share its cores. Default: its own."
    )

    @property
    def roles(self) -> list[str]:
        return ["decode"] * self.decode + ["prefill"] * self.prefill

    def ranks(self, role: str) -> int:
        return (role == "prefill" and self.prefill_tensor_parallel_size) or self.tensor_parallel_size

    @property
    def listed_roles(self) -> list[str]:
        """Those that /fleet shows once all are up. With data-parallel attention it lists each rank."""
        return [role for role in self.roles for _ in range(self.ranks(role) if self.enable_dp_attention else 1)]


@dataclass(frozen=True)
class Member:
    """One process of the fleet. It is configured by variables alone, since anyone can read a command line."""

    command: str
    env: dict[str, str] = field(repr=False)


def plan_gateway(settings: ServeSettings, worker_ports: Sequence[int]) -> Member:
    workers = [f"{LOOPBACK}:{port}" for port in worker_ports]
    return Member("gateway", _variables(GatewaySettings, settings, workers=workers))


def check_gpus(settings: ServeSettings, gpus: Sequence[str]) -> None:
    """Workers can share a GPU, but the ranks of one worker cannot."""
    for role in settings.roles:
        if 0 < len(gpus) < settings.ranks(role):
            own = role == "prefill" and settings.prefill_tensor_parallel_size
            raise SetupError(
                f"--{'prefill-' if own else ''}tensor-parallel-size is {settings.ranks(role)}, but only {len(gpus)} "
                f"GPU{' is' if len(gpus) == 1 else 's are'} visible; lower it, or pass --device cpu"
            )


def plan_workers(settings: ServeSettings, ports: Sequence[int], gpus: Sequence[str], core_table: Path) -> list[Member]:
    """Workers take the GPUs in turn, one for each rank. Where none are known, they share whatever devices they find."""
    roles, dealt = settings.roles, cycle(gpus)
    places = [list(islice(dealt, settings.ranks(role))) for role in roles]
    users = Counter(gpu for place in places for gpu in place)
    members = []
    for role, port, place in zip(roles, ports, places, strict=True):
        env = _variables(
            WorkerSettings,
            settings,
            host=LOOPBACK,
            port=port,
            local_workers=len(roles),
            device_workers=max((users[gpu] for gpu in place), default=len(roles)),
            tensor_parallel_size=settings.ranks(role),
            core_table=settings.core_table or str(core_table),
        )
        if place:
            env |= dict.fromkeys(GPU_VARIABLES, ",".join(place))
        members.append(Member(role, env))
    return members


def _variables(model: type[Settings], settings: ServeSettings, **own: Any) -> dict[str, str]:
    return flags.variables({name: value for name, value in settings if name in model.model_fields} | own)
