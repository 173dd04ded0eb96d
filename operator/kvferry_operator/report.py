"""The status of an InferenceService: what the operator reports back."""

from __future__ import annotations

from typing import Literal

from pydantic import ConfigDict, Field

from kvferry_operator.rollout.report import RolloutStatus
from kvferry_operator.spec import Part


class Report(Part):
    model_config = ConfigDict(validate_by_name=True)


class Condition(Report):
    type: str = Field(description="Ready: all runs as the spec says. Available: requests can be answered.")
    status: Literal["True", "False"] = Field(description="Whether the condition holds.")
    reason: str = Field(description="The cause, in one word.")
    message: str = Field(description="The cause, in full.")
    observed_generation: int = Field(description="The generation of the spec that the condition is about.")
    last_transition_time: str = Field(description="When the status last changed.")


class Replicas(Report):
    replicas: int = Field(description="How many pods are wanted.")
    ready_replicas: int = Field(description="How many are ready.")


class Transfer(Report):
    transports: list[str] = Field(description="What has carried KV between workers, such as tcp or rc_mlx5.")
    warning: str | None = Field(None, description="Set while fetching KV is slower than computing it.")


class Scaling(Report):
    last_decision: str | None = Field(None, description="The autoscaler's last change, and why it made it.")
    problem: str | None = Field(None, description="Why the gateways cannot be read, or the workers scaled.")


class Status(Report):
    observed_generation: int | None = Field(None, description="The generation of the spec last acted on.")
    conditions: list[Condition] = Field(
        [],
        description="The state of the service.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    selector: str | None = Field(None, description="The labels of the decode pods, for the scale subresource.")
    url: str | None = Field(None, description="Where clients reach the service.")
    api_key_secret: str | None = Field(None, description="The Secret whose api-key entry clients must present.")
    gateway: Replicas | None = Field(None, description="The gateway pods.")
    prefill: Replicas | None = Field(None, description="The prefill pods.")
    decode: Replicas | None = Field(None, description="The decode pods.")
    redis: Replicas | None = Field(None, description="The Redis pod.")
    rollout: RolloutStatus | None = Field(None, description="How far the pods are on their way to the spec.")
    transfer: Transfer | None = Field(None, description="How KV travels between workers.")
    autoscaling: Scaling | None = Field(None, description="What the autoscaler has done.")
