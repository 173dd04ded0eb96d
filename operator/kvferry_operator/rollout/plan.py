"""The children that a service should have now, on its way to those that its spec asks for.

The plan follows from the cluster and the hub's answer alone, so an operator that is killed at any point goes on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from kvferry_operator.cluster import Cluster
from kvferry_operator.events import Event
from kvferry_operator.pods import Fleet
from kvferry_operator.render import render
from kvferry_operator.rollout import steps
from kvferry_operator.rollout.hub import RETRY_SECONDS, Answer, Hub
from kvferry_operator.rollout.record import (
    NUDGE,
    Record,
    adopted,
    deployments,
    fresh,
    hub_model,
    load,
    nudge,
    satisfies,
    store,
)
from kvferry_operator.rollout.report import Phase, RolloutStatus
from kvferry_operator.rollout.scene import Scene, observe
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.spec import Manifest
from kvferry_operator.status import Cause

Children = Mapping[tuple[str, str], Manifest]  # by kind and name

_STEP_SECONDS = 5  # Some steps fall due by the clock, with no event.
_ANSWER_SECONDS = 1
_DOING = {
    "prefill": "replacing the prefill workers",
    "decode": "starting decode workers beside the present ones",
    "gateway": "replacing the gateways",
    "rest": "replacing the remaining decode workers",
}


@dataclass(frozen=True)
class Plan:
    children: list[Manifest]  # to be applied in this order
    status: RolloutStatus
    cause: Cause | None = None  # why the service does not run its spec, where its pods would not tell
    events: list[Event] = field(default_factory=list)
    again_seconds: float | None = None
    busy: bool = False  # whether scaling should wait


class Rollouts:
    """Plans for one service."""

    def __init__(self, cluster: Cluster, settings: OperatorSettings) -> None:
        self._hub = Hub(cluster, settings.hub_endpoint)

    def plan(
        self, resource: Manifest, fleet: Fleet, children: Children, pods: Sequence[Manifest], now: datetime
    ) -> Plan:
        def ask_hub() -> Answer:
            return self._hub.resolve(fleet.owner.namespace, fleet.spec.model, (fleet.owner.uid, nudge(resource)))

        return decide(resource, fleet, children, pods, now, ask_hub)


def decide(
    resource: Manifest,
    fleet: Fleet,
    children: Children,
    pods: Sequence[Manifest],
    now: datetime,
    ask_hub: Callable[[], Answer],
) -> Plan:
    rendered = render(fleet)
    others = [child for child in rendered if child["kind"] != "Deployment"]
    wanted, live = deployments(rendered), deployments(children.values())
    scene = observe(wanted, live, pods, now)
    number, stored = load(children)
    record = stored
    if not record and live:
        record = Record(serving=adopted(resource, fleet, list(children.values())))
    answer = None
    record = record and steps.prove(record, scene)
    while record and record.move:
        outdated = not satisfies(record.move.target, resource, fleet)
        earlier = record
        record = steps.advance(record, scene, outdated=outdated, decode_has_gpus=fleet.spec.gpus_of("decode") > 0)
        if record == earlier:
            break
    if not (record and record.move):
        record, answer = _follow_spec(record, resource, fleet, scene, ask_hub)
    status, cause = _report(record, answer, fleet)
    again_seconds = (RETRY_SECONDS if answer.cause else _ANSWER_SECONDS) if answer else None
    events = _events(resource, status, cause)
    if not record:
        return Plan(others, status, cause, events, again_seconds)
    shaped = [
        deployment | {"spec": deployment["spec"] | steps.shape(record, component, scene)}
        for component, deployment in wanted.items()
    ]
    kept = store(fleet.owner, number + (record != stored), record)
    if record.move or record.pinnable or (record.fallback and scene.replicas["decode"]):
        again_seconds = _STEP_SECONDS
    busy = bool(record.move and scene.replicas["decode"])  # A service at zero must still be woken.
    return Plan([*others, kept, *shaped], status, cause, events, again_seconds, busy)


def _follow_spec(
    record: Record | None, resource: Manifest, fleet: Fleet, scene: Scene, ask_hub: Callable[[], Answer]
) -> tuple[Record | None, Answer | None]:
    """Begin a rollout if the spec asks for one. Also gives the hub's answer, if that is what holds it up."""
    serving = record.serving if record else None
    if record and satisfies(record.serving, resource, fleet):
        # Pods that were started while the hub was away can be pinned at no cost until a worker has the model.
        if record.pinnable and not scene.ready("decode") and not scene.ready("prefill"):
            commit = ask_hub().commit
            return Record(serving=fresh(resource, fleet, commit)) if commit else record, None
        return Record(serving=record.serving, fallback=record.fallback), None
    if record and record.failure and satisfies(record.failure.revision, resource, fleet):
        return record, None
    commit = None
    if model := hub_model(resource["spec"]):
        if serving and (hub_model(serving.spec), serving.nudge) == (model, nudge(resource)):
            commit = serving.commit
        if not commit:
            answer = ask_hub()
            commit = answer.commit
            # Pods may reach a hub that the operator cannot. If it has reached it before, the outage will pass.
            if not commit and (not answer.unreachable or (serving and serving.commit)):
                return record, answer
    target = fresh(resource, fleet, commit)
    if record and scene.answers and target.templates != record.serving.templates:
        return steps.begin(record, target, scene), None
    return Record(serving=target, pinnable=bool(model and not commit)), None


def _report(record: Record | None, answer: Answer | None, fleet: Fleet) -> tuple[RolloutStatus, Cause | None]:
    phase: Phase
    move, failure = record and record.move, record and record.failure
    if move:
        phase = "Returning" if move.returning else "Progressing"
        message = _DOING[move.stage] + (", in the room that prefill gave up" if move.lending else "")
        if move.returning:
            message = "returning to the last good revision: " + (
                failure.cause.message if failure else "the spec changed"
            )
        cause: Cause | None = Cause(failure.cause.reason if failure else "Updating", message)
    elif answer:
        phase, cause = "Waiting", answer.cause or Cause("Resolving", "asking the hub for the model's commit")
        message = cause.message
    elif failure:
        phase = "Failed"
        message = (
            f"revision {failure.revision.name} was given up, and the last good one serves: {failure.cause.message}. "
            f"To try again, change the spec or the annotation {NUDGE}"
        )
        cause = Cause(failure.cause.reason, message)
    else:
        phase, message, cause = "Complete", "the pod templates are up to date", None
        if record and not record.serving.commit and not fleet.spec.model.volume:
            message += ", but name no hub commit, so a later pod may load other weights"
    status = RolloutStatus(
        phase=phase,
        message=message,
        revision=record.serving.name if record else None,
        target_revision=move.target.name if move else None,
        model_commit=record.serving.commit if record else None,
    )
    return status, cause


def _events(resource: Manifest, status: RolloutStatus, cause: Cause | None) -> list[Event]:
    earlier = resource.get("status", {}).get("rollout", {}).get("phase", "Waiting")
    # Waiting for the hub, and its end, are a part of every creation.
    if status.phase in (earlier, "Waiting") or (earlier, status.phase) == ("Waiting", "Complete"):
        return []
    return [Event(f"Rollout{status.phase}", status.message, warning=cause is not None and cause.reason != "Updating")]
