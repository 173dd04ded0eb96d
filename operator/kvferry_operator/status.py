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
    cause: Cause | None = None,
    *,
    wakes: bool = False,
) -> Status:
    """`cause` says why the spec is not in effect; what was running before may well go on serving.

    `wakes` says that a request would bring a decode worker.
    """
    by_component = {deployment["spec"]["selector"]["matchLabels"][COMPONENT]: deployment for deployment in deployments}
    counts = {
        component: Replicas(
            replicas=deployment["spec"]["replicas"], ready_replicas=deployment.get("status", {}).get("readyReplicas", 0)
        )
        for component, deployment in by_component.items()
    }
    # A rollout that is under way is a mere wait, too.
    unready = cause if cause and cause.reason != "Updating" else next(_causes(by_component, pods, cause), None)
    at_zero = "decode" in counts and not counts["decode"].replicas
    asleep = Cause("ScaledToZero", "no decode pod is wanted" + ("; a request starts one" if wakes else ""))
    ready = asleep if at_zero else Cause("Ready", "every pod is up to date and ready")
    available = asleep if at_zero else Cause("Available", "requests can be answered")
    outage = _outage(counts, ("gateway",) if at_zero and wakes else ("decode", "gateway"))
    return Status(
        observed_generation=resource["metadata"]["generation"],
        conditions=[
            _condition(resource, "Ready", unready, ready, now),
            _condition(resource, "Available", outage, available, now),
        ],
        gateway=counts.get("gateway"),
        prefill=counts.get("prefill"),
        decode=counts.get("decode"),
        redis=counts.get("redis"),
    )


def _condition(resource: Manifest, kind: str, against: Cause | None, success: Cause, now: datetime) -> Condition:
    reason, message = against or success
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


def _outage(counts: Mapping[str, Replicas], needed: Sequence[str]) -> Cause | None:
    for component in needed:
        if component not in counts or not counts[component].ready_replicas:
            return Cause("NoReadyPods", f"no {component} pod is ready")
    return None


def _causes(deployments: Mapping[str, Manifest], pods: Sequence[Manifest], progress: Cause | None) -> Iterator[Cause]:
    present = (component for component in _ORDER if component in deployments)  # Redis may be an outside one.
    waits = {component: wait for component in present if (wait := _wait(component, deployments[component]))}
    # The newest pod first: it runs the newest spec, and its fault is the one to fix.
    pods = sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]), reverse=True)
    for component in waits:
        for condition in deployments[component].get("status", {}).get("conditions", []):
            if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
                yield Cause("PodsRefused", f"{component}: {condition['message']}")
        for pod in pods:
            metadata = pod["metadata"]
            if metadata["labels"].get(COMPONENT) == component and "deletionTimestamp" not in metadata:
                yield from (Cause(reason, f"pod {metadata['name']}: {text}") for reason, text in faults(pod))
    if progress:
        yield progress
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


def faults(pod: Manifest) -> Iterator[Cause]:
    status = pod.get("status", {})
    if status.get("phase") == "Failed":
        return  # An evicted pod stays listed long after it has been replaced.
    for condition in status.get("conditions", []):
        if condition.get("reason") == "Unschedulable":
            yield Cause("Unschedulable", condition["message"])
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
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
            if "No such option" in last_line and "--api-key-file" in last_line:
                yield Cause("ImageTooOld", "its image is older than the operator; raise or remove spec.image")
            else:
                yield Cause("Crashing", last_line or f"exited with status {ended['exitCode']}")
