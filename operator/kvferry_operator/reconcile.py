"""One pass over one service: plan, apply, prune, report.

A pass starts from what the cluster holds, so it can be cut off or repeated at any point.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import get_args

from pydantic import ValidationError

from kvferry_operator import credentials
from kvferry_operator.autoscaling import Autoscaler, Findings
from kvferry_operator.children import Children, Outdated, Refusal
from kvferry_operator.cluster import Cluster, Conflict, NotFound
from kvferry_operator.events import Event, news, record
from kvferry_operator.owner import CHILD_KINDS, Component, Owner
from kvferry_operator.passes import Outcome
from kvferry_operator.pods import ROLES, Fleet
from kvferry_operator.render import url
from kvferry_operator.report import Scaling, Transfer
from kvferry_operator.rollout.plan import Plan, Rollouts
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.spec import Manifest, Spec
from kvferry_operator.status import describe
from kvferry_operator.view import Key, View
from kvferry_protocol.logs import log


class Reconciler:
    """Keeps the service of one name as its spec says. Only one of its passes may run at a time."""

    def __init__(
        self, cluster: Cluster, settings: OperatorSettings, namespace: str, name: str, wake: Callable[[], object]
    ) -> None:
        self.view = View(cluster, namespace, name)
        self._cluster = cluster
        self._settings = settings
        self._wake = wake
        self._service: _Service | None = None

    def run(self, afresh: bool) -> Outcome:
        if afresh:
            self.view.doubt()
        resource = self.view.resource()
        metadata = resource["metadata"] if resource and "deletionTimestamp" not in resource["metadata"] else {}
        if self._service and self._service.owner.uid != metadata.get("uid"):
            self._service.autoscaler.stop()
            self._service = None
        if not resource or not metadata:
            return Outcome(gone=True)  # The garbage collector removes the children.
        if not self._service:
            owner = Owner(metadata["namespace"], metadata["name"], metadata["uid"])
            self._service = _Service(self._cluster, self._settings, self.view, owner, self._wake)
        try:
            return self._service.reconcile(resource, datetime.now(UTC))
        except Outdated:
            return Outcome(again_seconds=0)
        except (Conflict, NotFound):
            self.view.doubt()
            return Outcome(failed=True)


class _Service:
    """What is remembered of one owner between passes. It only saves work, but for what the autoscaler has measured."""

    def __init__(
        self, cluster: Cluster, settings: OperatorSettings, view: View, owner: Owner, wake: Callable[[], object]
    ) -> None:
        self.owner = owner
        self.autoscaler = Autoscaler(scale=cluster.scale, changed=wake)
        self._cluster = cluster
        self._settings = settings
        self._view = view
        self._children = Children(cluster, view)
        self._rollouts = Rollouts(cluster, settings)
        self._spec: Spec | None = None
        self._planned_events: Sequence[Event] = ()

    def reconcile(self, resource: Manifest, now: datetime) -> Outcome:
        stored = resource.get("status", {})
        # What this pass cannot find out stays as it was.
        report = {field: stored.get(field) for field in ("url", "apiKeySecret", "rollout")}
        plan = refusal = None
        try:
            self._spec = spec = _parse(resource)
            children, pods = self._observe()
            plan = self._plan(resource, spec, children, pods, now)
            self._converge(spec, plan, children)
            report["rollout"] = plan.status.model_dump(by_alias=True, exclude_none=True, mode="json")
            report |= {
                "url": url(self.owner, spec),
                "apiKeySecret": None if spec.tenants_secret_ref else self.owner.secret_name,
            }
        except Refusal as error:
            refusal = error.cause
        children, pods = self._observe()
        deployments: dict[str, Manifest] = {
            component: children[key]
            for component in get_args(Component)
            if (key := ("Deployment", self.owner.child_name(component))) in children
        }
        findings = self._autoscale(children, deployments, pods, hold=bool(plan and plan.busy))
        cause = refusal or (plan.cause if plan else None)
        status = describe(resource, list(deployments.values()), pods, now, cause, wakes=findings.asleep)
        selector = ",".join(f"{name}={value}" for name, value in self.owner.labels("decode").items())
        status = status.model_copy(update={"selector": selector, **_found(findings, stored)})
        report = status.model_dump(by_alias=True, exclude_none=True) | report
        self._publish(resource, {field: value for field, value in report.items() if value is not None}, plan, now)
        return Outcome(failed=bool(refusal), again_seconds=plan.again_seconds if plan else None)

    def _observe(self) -> tuple[dict[Key, Manifest], list[Manifest]]:
        objects = self._view.objects()
        children = {key: child for key, child in objects.items() if key[0] in CHILD_KINDS and self.owner.owns(child)}
        return children, [pod for (kind, _), pod in objects.items() if kind == "Pod"]

    def _secrets(self, children: Mapping[Key, Manifest]) -> credentials.Credentials:
        return children.get(("Secret", self.owner.secret_name), {}).get("data", {})

    def _plan(
        self, resource: Manifest, spec: Spec, children: dict[Key, Manifest], pods: list[Manifest], now: datetime
    ) -> Plan:
        fleet = Fleet(self.owner, spec, credentials.complete(self._secrets(children)), self._settings)
        try:
            return self._rollouts.plan(resource, fleet, children, pods, now)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            # No schema checks a podTemplate's spec, and status must not go on describing an earlier spec.
            log.debug("planning failed here", exc_info=True)
            message = f"cannot make pods from this spec ({type(error).__name__}: {error}); check its podTemplate fields"
            raise Refusal("InvalidSpec", message) from error

    def _converge(self, spec: Spec, plan: Plan, children: Mapping[Key, Manifest]) -> None:
        for role in ROLES:
            deployment = children.get(("Deployment", self.owner.child_name(role)))
            if deployment and getattr(spec, role).max_replicas:
                self._children.hand_over(deployment)
        self._children.converge(self.owner, plan.children, children)

    def _autoscale(
        self, children: Mapping[Key, Manifest], deployments: Mapping[str, Manifest], pods: list[Manifest], hold: bool
    ) -> Findings:
        """A service whose spec has just been refused goes on scaling as the last good one said."""
        key = self._secrets(children).get(credentials.OPERATOR_KEY)
        if not self._spec or not key:
            return Findings()
        roles = {role: deployments[role] for role in ROLES if role in deployments}
        text = base64.b64decode(key).decode(errors="replace").strip()
        return self.autoscaler.follow(self._spec, roles, pods, text, hold=hold)

    def _publish(self, resource: Manifest, report: Manifest, plan: Plan | None, now: datetime) -> None:
        stored = resource.get("status", {})
        if report != stored:
            self._view.note(self._cluster.apply_status(resource, report))
        planned = plan.events if plan else ()
        events = [event for event in planned if event not in self._planned_events]
        self._planned_events = planned
        for event in dict.fromkeys((*events, *news(stored, report))):
            record(self._cluster, resource, event, now)


def _found(findings: Findings, stored: Manifest) -> dict[str, object]:
    """The status fields that come from the gateways. The last decision outlives the operator that made it."""
    decision = findings.decision or stored.get("autoscaling", {}).get("lastDecision")
    transports = list(findings.transports) or stored.get("transfer", {}).get("transports", [])
    transfer = Transfer(transports=transports, warning=findings.slow_transfer)
    scaling = Scaling(last_decision=decision, problem=findings.problem)
    return {
        "transfer": transfer if transports or findings.slow_transfer else None,
        "autoscaling": scaling if decision or findings.problem else None,
    }


def _parse(resource: Manifest) -> Spec:
    try:
        return Spec.model_validate(resource["spec"])
    except ValidationError as error:
        faults = (f"spec.{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise Refusal("InvalidSpec", "; ".join(faults)) from error
