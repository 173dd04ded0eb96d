"""One service's autoscaler: it polls the gateways and scales the role Deployments, and writes nothing else.

It has a thread of its own, so that a gateway that hangs delays no pass and no other service. Without a reading it
changes nothing. It keeps no record: after a restart it takes the counts that it finds, and gives them their time.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from http.client import HTTPException
from statistics import median
from typing import NamedTuple, get_args

import msgspec

from kvferry_operator.autoscaling.policy import Goal, Policy
from kvferry_operator.autoscaling.reading import Load, Reading, fetch, load_between
from kvferry_operator.autoscaling.transfer import slow_transfer, transports
from kvferry_operator.cluster import ApiError
from kvferry_operator.owner import COMPONENT
from kvferry_operator.spec import Manifest, Spec, Workers
from kvferry_protocol.logs import log
from kvferry_protocol.settings import Role

POLL_SECONDS = 2.0
FIXED_POLL_SECONDS = 15.0  # for a service that only needs its transport shown
STARTUP_SECONDS = 120.0  # until one has been measured
LONGEST_STARTUP_SECONDS = 900.0  # a pod that took longer was waiting for a node, or became ready a second time
PATIENCE = 3  # polls that fail before status says so


@dataclass(frozen=True)
class Findings:
    """For status. It holds no running figure, so a steady service causes no write."""

    transports: tuple[str, ...] = ()
    slow_transfer: str | None = None
    decision: str | None = None
    problem: str | None = None
    asleep: bool = False


class _View(NamedTuple):
    spec: Spec
    scaled: Mapping[Role, Manifest]  # the Deployments of the roles that have maxReplicas
    gateways: list[tuple[str, int]]
    key: str
    hold: bool


class Autoscaler:
    def __init__(self, scale: Callable[[Manifest, int], object], changed: Callable[[], object]) -> None:
        """`changed` is called, from another thread, when there are new findings."""
        self._scale, self._changed = scale, changed
        self._view: _View | None = None
        self._findings = Findings()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._startup_seconds: dict[Role, float] = {}
        self._policies: dict[Role, Policy] = {}
        self._written: dict[Role, tuple[str, int]] = {}  # the version that was scaled, and to what
        self._reading: Reading | None = None
        self._failures = 0

    def follow(
        self,
        spec: Spec,
        deployments: Mapping[Role, Manifest],
        pods: Sequence[Manifest],
        operator_key: str,
        *,
        hold: bool = False,
    ) -> Findings:
        """Take the service as it now is, without blocking. Under `hold`, for a rollout, it only wakes a role."""
        scaled = {role: each for role, each in deployments.items() if getattr(spec, role).max_replicas}
        for role in get_args(Role):
            if seconds := [each for pod in _of(pods, role) if (each := _startup_seconds(pod))]:
                self._startup_seconds[role] = min(median(seconds), LONGEST_STARTUP_SECONDS)
        gateways = [address for pod in _of(pods, "gateway") if (address := _address(pod))]
        # The entry may list several keys, as while one is rotated, and the gateways accept each.
        self._view = _View(spec, scaled, gateways, next(iter(operator_key.split()), ""), hold)
        if gateways and not self._thread:
            self._thread = threading.Thread(target=self._run, name="autoscaler", daemon=True)
            self._thread.start()
        asleep = "decode" in scaled and not spec.decode.min_replicas and not scaled["decode"]["spec"]["replicas"]
        findings = self._findings if scaled else replace(self._findings, decision=None, problem=None)
        return replace(findings, asleep=asleep)

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        polled_at = -FIXED_POLL_SECONDS
        while not self._stopped.is_set():
            view = self._view
            if view and view.gateways and (view.scaled or time.monotonic() - polled_at >= FIXED_POLL_SECONDS):
                polled_at, before = time.monotonic(), self._findings
                try:
                    self._poll(view)
                except Exception as error:  # such as an API server that is down; the loop must outlive it
                    log.warning("the autoscaler will try again after %r", error)
                if self._findings != before and not self._stopped.is_set():
                    self._changed()
            self._stopped.wait(POLL_SECONDS)

    def _poll(self, view: _View) -> None:
        reports, problem = [], None
        for host, port in view.gateways:
            try:
                reports.append(fetch(host, port, view.key))
            except (OSError, HTTPException, msgspec.DecodeError) as error:
                problem = f"the operator cannot read /fleet on any gateway pod: {error}"
        if not reports:
            self._failures += 1
            if self._failures == PATIENCE:
                self._findings = replace(self._findings, problem=problem)
            return
        self._failures = 0
        reading = Reading(time.monotonic(), reports)
        load, self._reading = load_between(self._reading or reading, reading), reading
        assert self._view
        view, problem = self._view, None  # a pass may have come while the gateways answered
        roles = [role for role, each in view.scaled.items() if not (view.hold and each["spec"]["replicas"])]
        self._policies = {role: self._policies.get(role) or Policy(role) for role in roles}
        for role in sorted(self._policies):  # decode first: it alone can answer, if there is room for only one
            problem = self._steer(role, view, load) or problem
        self._findings = replace(
            self._findings,
            transports=transports(reading),
            slow_transfer=slow_transfer(reading, self._findings.slow_transfer),
            problem=problem,
        )

    def _steer(self, role: Role, view: _View, load: Load) -> str | None:
        """Returns what went wrong, if anything did."""
        metadata, replicas = view.scaled[role]["metadata"], view.scaled[role]["spec"]["replicas"]
        namespace, name, version = metadata["namespace"], metadata["name"], metadata["resourceVersion"]
        written_version, written = self._written.get(role, (None, 0))
        if version == written_version:  # no pass has shown the last write yet
            replicas = written
        decision = self._policies[role].decide(load, replicas, self._goal(role, view.spec))
        if decision.replicas == replicas or self._stopped.is_set():
            return None
        try:
            self._scale(view.scaled[role], decision.replicas)
        except ApiError as error:
            return None if error.status in (404, 409) else f"the operator cannot scale {name}: {error}"
        self._written[role] = version, decision.replicas
        sentence = f"scaled {role} from {replicas} to {decision.replicas}: {decision.reason}"
        log.info("%s/%s: %s", namespace, name, sentence)
        self._findings = replace(self._findings, decision=sentence)
        return None

    def _goal(self, role: Role, spec: Spec) -> Goal:
        workers: Workers = getattr(spec, role)
        targets = spec.autoscaling
        assert workers.max_replicas
        return Goal(
            workers.min_replicas,
            workers.max_replicas,
            targets.first_token_seconds,
            targets.inter_token_seconds,
            targets.idle_seconds,
            targets.startup_seconds or self._startup_seconds.get(role, STARTUP_SECONDS),
        )


def _of(pods: Sequence[Manifest], component: str) -> list[Manifest]:
    return [pod for pod in pods if pod["metadata"]["labels"].get(COMPONENT) == component]


def _address(pod: Manifest) -> tuple[str, int] | None:
    """A gateway counts whether or not it is ready. The IP of one that has ended may be another pod's by now."""
    status = pod.get("status", {})
    ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", []))
    port = next((port["containerPort"] for port in ports if port.get("name") == "http"), None)
    return (status["podIP"], port) if status.get("phase") == "Running" and port and status.get("podIP") else None


def _startup_seconds(pod: Manifest) -> float | None:
    status = pod.get("status", {})
    ready = [each for each in status.get("conditions", []) if (each["type"], each["status"]) == ("Ready", "True")]
    if not ready or any(each["restartCount"] for each in status.get("containerStatuses", [])):
        return None
    created = pod["metadata"]["creationTimestamp"]
    became = ready[0].get("lastTransitionTime") or created
    return (datetime.fromisoformat(became) - datetime.fromisoformat(created)).total_seconds()
