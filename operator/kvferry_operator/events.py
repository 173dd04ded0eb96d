"""The events that `kubectl describe` shows. They only repeat what status says, so one that is lost stops nothing."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from kvferry_operator.cluster import ApiError, Cluster
from kvferry_operator.owner import MANAGER
from kvferry_operator.spec import API_VERSION, KIND, Manifest
from kvferry_protocol.logs import log

_LONGEST_MESSAGE = 1024
_CALM_REASONS = {"Ready", "ScaledToZero", "Starting", "Updating"}  # The others are warnings.


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False


def news(before: Manifest, after: Manifest) -> Iterator[Event]:
    """The events that tell of a change in status."""

    def ready(status: Manifest) -> Manifest:
        return next((condition for condition in status.get("conditions", []) if condition["type"] == "Ready"), {})

    # Asking the hub is a moment of every creation.
    if (reason := ready(after)["reason"]) not in (ready(before).get("reason"), "Resolving"):
        yield Event(reason, ready(after)["message"], reason not in _CALM_REASONS)
    if (decision := after.get("autoscaling", {}).get("lastDecision")) != before.get("autoscaling", {}).get(
        "lastDecision"
    ):
        yield Event("Scaled", decision)
    for part, field, reason in (("autoscaling", "problem", "CannotScale"), ("transfer", "warning", "SlowTransfer")):
        if (message := after.get(part, {}).get(field)) and field not in before.get(part, {}):
            yield Event(reason, message, warning=True)


def record(cluster: Cluster, resource: Manifest, event: Event, now: datetime) -> None:
    about = {field: resource["metadata"][field] for field in ("name", "namespace", "uid")}
    namespace, name, time = about["namespace"], about["name"], f"{now:%Y-%m-%dT%H:%M:%SZ}"
    log.info("%s/%s: %s: %r", namespace, name, event.reason, event.message)
    manifest = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{name}.", "namespace": namespace},
        "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **about},
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message[:_LONGEST_MESSAGE],
        "source": {"component": MANAGER},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
    try:
        cluster.create(manifest)
    except ApiError as error:
        log.warning("%s/%s: could not record an event: %s", namespace, name, error)
