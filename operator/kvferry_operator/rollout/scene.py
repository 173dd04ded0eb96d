"""What a rollout needs to know of a service's pods at one moment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from kvferry_operator.owner import COMPONENT
from kvferry_operator.rollout.record import Revision, stamp
from kvferry_operator.spec import Manifest
from kvferry_operator.status import Cause, faults

_CRASHES = 2  # restarts; one may be bad luck
_FAULT_SECONDS = 60  # for which a registry or a missing Secret may hold a pod up


@dataclass(frozen=True)
class Pod:
    component: str
    stamp: str | None
    created: datetime
    leaving: bool
    ready_seconds: float | None  # for how long it has been ready
    unplaced: str | None  # why no node takes it
    fault: Cause | None  # one that has lasted

    @property
    def ready(self) -> bool:
        return self.ready_seconds is not None and not self.leaving

    @property
    def loading(self) -> bool:
        return self.ready_seconds is None and self.unplaced is None


@dataclass(frozen=True)
class Scene:
    now: datetime
    pods: Sequence[Pod]
    replicas: Mapping[str, int]  # by component
    specs: Mapping[str, Manifest]  # of the Deployments as they are
    refusals: Mapping[str, str]  # why the API server makes no more pods of a component

    def of(self, component: str) -> list[Pod]:
        return [pod for pod in self.pods if pod.component == component]

    def ready(self, component: str) -> int:
        return sum(pod.ready for pod in self.of(component))

    def new(self, component: str, target: Revision) -> list[Pod]:
        wanted = stamp(target.templates[component])
        return [pod for pod in self.of(component) if pod.stamp == wanted and not pod.leaving]

    def old(self, component: str, target: Revision) -> list[Pod]:
        """Those that are leaving count, since they still hold streams and GPUs."""
        wanted = stamp(target.templates[component])
        return [pod for pod in self.of(component) if pod.stamp != wanted]

    def seconds_since(self, moment: datetime) -> float:
        return (self.now - moment).total_seconds()

    @property
    def draining(self) -> bool:
        return any(pod.leaving for pod in (*self.of("prefill"), *self.of("decode")))

    @property
    def answers(self) -> bool:
        """Whether there is a service to protect. One that is scaled to zero counts."""
        return bool(self.ready("gateway") and (self.ready("decode") or not self.replicas["decode"]))


def observe(
    wanted: Mapping[str, Manifest], live: Mapping[str, Manifest], pods: Sequence[Manifest], now: datetime
) -> Scene:
    """`wanted` and `live` are Deployments by component. Where the first sets no replicas, others choose them."""
    replicas = {
        component: deployment["spec"].get("replicas", live.get(component, {}).get("spec", {}).get("replicas", 1))
        for component, deployment in wanted.items()
    }
    refusals = {
        component: condition["message"]
        for component, deployment in live.items()
        for condition in deployment.get("status", {}).get("conditions", [])
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True")
    }
    specs = {component: live[component]["spec"] for component in live.keys() & wanted.keys()}
    return Scene(now, list(_pods(pods, now)), replicas, specs, refusals)


def _pods(manifests: Sequence[Manifest], now: datetime) -> Iterator[Pod]:
    for manifest in sorted(manifests, key=lambda pod: pod["metadata"]["name"]):
        metadata, status = manifest["metadata"], manifest.get("status", {})
        deadline = metadata.get("deletionTimestamp")
        # Evicted pods, and those of a dead node, stay listed for any length of time.
        if status.get("phase") in ("Failed", "Succeeded") or (deadline and datetime.fromisoformat(deadline) < now):
            continue
        created = datetime.fromisoformat(metadata["creationTimestamp"])
        ready_seconds = unplaced = None
        for condition in status.get("conditions", []):
            if (condition["type"], condition["status"]) == ("Ready", "True"):
                since = condition.get("lastTransitionTime") or metadata["creationTimestamp"]
                ready_seconds = (now - datetime.fromisoformat(since)).total_seconds()
            elif condition.get("reason") == "Unschedulable":
                unplaced = condition["message"]
        fault = _lasting_fault(manifest, (now - created).total_seconds())
        component = metadata["labels"].get(COMPONENT, "")
        yield Pod(component, stamp(manifest), created, bool(deadline), ready_seconds, unplaced, fault)


def _lasting_fault(pod: Manifest, age_seconds: float) -> Cause | None:
    containers = pod.get("status", {}).get("containerStatuses", [])
    restarts = max((container.get("restartCount", 0) for container in containers), default=0)
    for reason, message in faults(pod):
        stuck = reason in ("ImageUnavailable", "CannotStart") and age_seconds >= _FAULT_SECONDS
        if stuck or (restarts >= _CRASHES and reason != "Unschedulable"):
            return Cause(reason, f"pod {pod['metadata']['name']}: {message}")
    return None
