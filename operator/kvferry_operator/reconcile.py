"""One pass over one service: read, render, apply, prune, report.

A pass starts from what the cluster holds, so it can be cut off or repeated at any point. It never writes an object
that the service does not own.
"""

from __future__ import annotations

from datetime import UTC, datetime
from enum import Enum, auto

from kubernetes.dynamic.exceptions import ConflictError, DynamicApiError
from pydantic import ValidationError

from kvferry_operator import credentials
from kvferry_operator.cluster import Cluster, explain
from kvferry_operator.owner import CHILD_KINDS, Owner
from kvferry_operator.pods import Fleet
from kvferry_operator.render import render, url
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.spec import KIND, Manifest, Spec
from kvferry_operator.status import Cause, describe
from kvferry_protocol.logs import log

Key = tuple[str, str]  # (kind, name)


class Outcome(Enum):
    SETTLED = auto()
    RETRY = auto()
    GONE = auto()


class Refusal(Exception):
    """The spec cannot be applied as things stand."""

    def __init__(self, reason: str, message: str) -> None:
        self.cause = Cause(reason, message)


class Reconciler:
    """Keeps the service of one name as its spec says. Only one of its passes may run at a time."""

    def __init__(self, cluster: Cluster, settings: OperatorSettings, namespace: str, name: str) -> None:
        self._cluster = cluster
        self._settings = settings
        self._namespace = namespace
        self._name = name
        # What was last applied to each child, and the resourceVersion that came of it. It only saves writes.
        self._applied: dict[Key, tuple[Manifest, str]] = {}

    def run(self) -> Outcome:
        resource = self._cluster.get(KIND, self._namespace, self._name)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            return Outcome.GONE  # The garbage collector removes the children.
        owner = Owner(self._namespace, self._name, resource["metadata"]["uid"])
        children = {
            (kind, child["metadata"]["name"]): child
            for kind in CHILD_KINDS
            for child in self._cluster.find(kind, owner.namespace, owner.labels())
            if owner.owns(child)
        }
        refusal = None
        reached_at = {field: resource.get("status", {}).get(field) for field in ("url", "apiKeySecret")}
        try:
            spec = _parse(resource)
            self._converge(owner, spec, children)
            reached_at = {"url": url(owner, spec), "apiKeySecret": owner.secret_name}
        except Refusal as error:
            refusal = error.cause
        deployments = [child for (kind, _), child in children.items() if kind == "Deployment"]
        pods = self._cluster.find("Pod", owner.namespace, owner.labels())
        status = describe(resource, deployments, pods, datetime.now(UTC), refusal)
        report = status.model_dump(by_alias=True) | reached_at
        report = {field: value for field, value in report.items() if value is not None}
        if report != resource.get("status"):
            self._cluster.apply_status(resource, report)
            ready = status.conditions[0]
            if ready.model_dump(by_alias=True) not in resource.get("status", {}).get("conditions", []):
                log.info("%s/%s: %s: %s", owner.namespace, owner.name, ready.reason, ready.message)
        return Outcome.RETRY if refusal else Outcome.SETTLED

    def _converge(self, owner: Owner, spec: Spec, children: dict[Key, Manifest]) -> None:
        """Bring the cluster, and `children` with it, to what the spec asks for."""
        secret_key = ("Secret", owner.secret_name)
        self._claim(owner, secret_key, children)
        stored = children.get(secret_key, {}).get("data", {})
        fleet = Fleet(owner, spec, credentials.complete(stored), self._settings)
        wanted = {(child["kind"], child["metadata"]["name"]): child for child in render(fleet)}
        for key in wanted:
            self._claim(owner, key, children)
        for key, child in wanted.items():
            children[key] = self._apply(key, child, children.get(key))
        for key in children.keys() - wanted.keys():
            self._cluster.delete(key[0], children.pop(key))

    def _claim(self, owner: Owner, key: Key, children: dict[Key, Manifest]) -> None:
        """Make sure that a name is free or ours. A child that has lost its labels is found only by its name."""
        kind, name = key
        if key not in children and (found := self._cluster.get(kind, owner.namespace, name)):
            if not owner.owns(found):
                raise Refusal("NameTaken", f"{kind} {name} is not this service's own; remove it or rename the service")
            children[key] = found

    def _apply(self, key: Key, child: Manifest, live: Manifest | None) -> Manifest:
        version = live and live["metadata"]["resourceVersion"]
        if live and self._applied.get(key) == (child, version):
            return live
        request = child
        if live and child["kind"] == "Secret":
            # Its data was copied from what was read, and must not undo an edit made since.
            request = child | {"metadata": child["metadata"] | {"resourceVersion": version}}
        try:
            result = self._cluster.apply(request)
        except ConflictError:
            raise  # Nothing is wrong with the spec: the next pass reads again.
        except DynamicApiError as error:
            raise Refusal("ApplyFailed", f"{' '.join(key)}: {explain(error)}") from error
        self._applied[key] = (child, result["metadata"]["resourceVersion"])
        return result


def _parse(resource: Manifest) -> Spec:
    try:
        return Spec.model_validate(resource["spec"])
    except ValidationError as error:
        faults = (f"spec.{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise Refusal("InvalidSpec", "; ".join(faults)) from error
