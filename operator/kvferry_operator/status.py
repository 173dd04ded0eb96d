"""A service's status, as a pure function of its Deployments and pods.

The same cluster gives the same status, so an unchanged one is never written. A fault is named before a mere wait.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from kvferry_operator.owner import COMPONENT
from kvferry_operator.report import Condition, Replicas, Status
from kvferry_operator.spec import Manifest

_ORDER = ("decode", "prefill", "redis", "gateway")  # Gateways come last, since they wait for workers.
_IMAGE_FAULTS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_LONGEST_MESSAGE = 1024


class Cause(NamedTuple):
    """Why a condition does not hold."""

    reason: str
    message: str


def describe(
    resource: Manifest,
    deployments: Sequence[Manifest],
    pods: Sequence[Manifest],
    now: datetime,
    refusal: Cause | None = None,
) -> Status:
    """`refusal` says why the spec could not be applied; what was running before may well go on serving."""
    by_component = {deployment["spec"]["selector"]["matchLabels"][COMPONENT]: deployment for deployment in deployments}
    counts = {
        component: Replicas(
            replicas=deployment["spec"]["replicas"], ready_replicas=deployment.get("status", {}).get("readyReplicas", 0)
        )
        for component, deployment in by_component.items()
    }
    unready = refusal or next(_causes(by_component, pods), None)
    return Status(
        observed_generation=resource["metadata"]["generation"],
        conditions=[
            _condition(resource, "Ready", unready, "every pod is up to date and ready", now),
            _condition(resource, "Available", _outage(counts), "requests can be answered", now),
        ],
        gateway=counts.get("gateway"),
        prefill=counts.get("prefill"),
        decode=counts.get("decode"),
        redis=counts.get("redis"),
    )


def _condition(resource: Manifest, kind: str, against: Cause | None, success: str, now: datetime) -> Condition:
    reason, message = against or Cause(kind, success)
    earlier = {
        (condition["type"], condition["status"]): condition["lastTransitionTime"]
        for condition in resource.get("status", {}).get("conditions", [])
    }
    return Condition(
        type=kind,
        status="False" if against else "True",
        reason=reason,
        message=message[:_LONGEST_MESSAGE],
        observed_generation=resource["metadata"]["generation"],
        last_transition_time=earlier.get((kind, str(not against)), f"{now:%Y-%m-%dT%H:%M:%SZ}"),
    )


def _outage(counts: Mapping[str, Replicas]) -> Cause | None:
    for component in ("decode", "gateway"):
        if component not in counts or not counts[component].ready_replicas:
            return Cause("NoReadyPods", f"no {component} pod is ready")
    return None


def _causes(deployments: Mapping[str, Manifest], pods: Sequence[Manifest]) -> Iterator[Cause]:
    waits = {component: wait for component in _ORDER if (wait := _wait(component, deployments[component]))}
    # The newest pod first: it runs the newest spec, and its fault is the one to fix.
    pods = sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]), reverse=True)
    for component in waits:
        for condition in deployments[component].get("status", {}).get("conditions", []):
            if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
                yield Cause("PodsRefused", f"{component}: {condition['message']}")
        for pod in pods:
            metadata = pod["metadata"]
            if metadata["labels"].get(COMPONENT) == component and "deletionTimestamp" not in metadata:
                yield from (Cause(reason, f"pod {metadata['name']}: {text}") for reason, text in _faults(pod))
    yield from waits.values()


def _wait(component: str, deployment: Manifest) -> Cause | None:
    wanted, status = deployment["spec"]["replicas"], deployment.get("status", {})
    ready, updated = status.get("readyReplicas", 0), status.get("updatedReplicas", 0)
    if ready < wanted:
        return Cause("Starting", f"{ready} of {wanted} {component} pods are ready")
    seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
    if not seen or not updated == status.get("replicas", 0) == wanted:
        return Cause("Updating", f"{component} pods are being replaced")
    return None


def _faults(pod: Manifest) -> Iterator[Cause]:
    status = pod.get("status", {})
    if status.get("phase") == "Failed":
        return  # An evicted pod stays listed long after it has been replaced.
    for condition in status.get("conditions", []):
        if condition.get("reason") == "Unschedulable":
            yield Cause("Unschedulable", condition["message"])
    for container in status.get("containerStatuses", []):
        if container["ready"]:
            continue
        waiting = container["state"].get("waiting", {})
        ended = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
        if waiting.get("reason") in _IMAGE_FAULTS:
            yield Cause("ImageUnavailable", waiting.get("message", f"cannot pull {container['image']}"))
        elif waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
            yield Cause("CannotStart", waiting.get("message", waiting["reason"]))
        elif ended and ended.get("reason") == "OOMKilled":
            yield Cause("OutOfMemory", "ran out of memory; raise its resources.limits.memory")
        elif ended:
            last_line = ended.get("message", "").strip().rpartition("\n")[2]
            yield Cause("Crashing", last_line or f"exited with status {ended['exitCode']}")
