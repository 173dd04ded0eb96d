"""Writes one service's children. It never writes an object that the service does not own, and no child that is right.

Both rules are the API server's to keep, so they hold however stale the view is: each write names the object it is for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kvferry_operator.cluster import AUTOSCALER, ApiError, Cluster, Conflict, NotFound
from kvferry_operator.owner import CHILD_KINDS, MANAGER, Owner
from kvferry_operator.spec import Manifest
from kvferry_operator.status import Cause
from kvferry_operator.view import Key, View, key_of

# No object has this resourceVersion, so an apply that names it can create one but never change one.
_ONLY_IF_ABSENT = {"resourceVersion": "1"}


class Refusal(Exception):
    """The spec cannot be applied as things stand."""

    def __init__(self, reason: str, message: str) -> None:
        self.cause = Cause(reason, message)


class Outdated(Exception):
    """The pass was planned from a view that has since been put right."""


def held_fields(live: Manifest) -> Manifest:
    """The fields that the operator owns. Whoever changes or removes one of them takes it out of this set."""
    for entry in live["metadata"].get("managedFields", []):
        if (entry["manager"], entry["operation"]) == (MANAGER, "Apply") and "subresource" not in entry:
            return entry["fieldsV1"]
    return {}


class Children:
    def __init__(self, cluster: Cluster, view: View) -> None:
        self._cluster = cluster
        self._view = view
        # What was last applied to each child, the object it went to and the fields that it left the operator with.
        self._applied: dict[Key, tuple[Manifest, str, Manifest]] = {}

    def converge(self, owner: Owner, wanted: Sequence[Manifest], live: Mapping[Key, Manifest]) -> None:
        """Apply `wanted`, kind by kind, and then delete the rest of `live`."""
        for child in sorted(wanted, key=lambda child: list(CHILD_KINDS).index(child["kind"])):
            self._apply(owner, child, live.get(key_of(child)))
        for key in live.keys() - set(map(key_of, wanted)):
            self._cluster.delete(key[0], live[key])
            self._view.note(live[key], deleted=True)
            self._applied.pop(key, None)

    def hand_over(self, deployment: Manifest) -> None:
        """Let the autoscaler start from the present count, which would fall to 1 as the operator let go of it."""
        if "f:replicas" in held_fields(deployment).get("f:spec", {}):
            metadata = {
                field: deployment["metadata"][field] for field in ("name", "namespace", "resourceVersion", "uid")
            }
            count = {"metadata": metadata, "spec": {"replicas": deployment["spec"]["replicas"]}}
            self._cluster.apply({"apiVersion": "apps/v1", "kind": "Deployment", **count}, AUTOSCALER)

    def _apply(self, owner: Owner, child: Manifest, live: Manifest | None) -> None:
        kind, name = key = key_of(child)
        if live and self._applied.get(key) == (child, live["metadata"]["uid"], held_fields(live)):
            return
        # A Secret's data was copied from what was read, and must not undo an edit made since.
        same = ("uid", "resourceVersion") if kind == "Secret" else ("uid",)
        condition = {field: live["metadata"][field] for field in same} if live else _ONLY_IF_ABSENT
        try:
            result = self._cluster.apply(child | {"metadata": child["metadata"] | condition})
        except Conflict as error:
            # A child that has lost its labels is found only by its name.
            found = self._cluster.get(kind, owner.namespace, name)
            if found and not owner.owns(found):
                message = f"{kind} {name} is not this service's own; remove it or rename the service"
                raise Refusal("NameTaken", message) from error
            if known := found or live:
                self._view.note(known, deleted=not found)
            raise Outdated from error
        except ApiError as error:
            if error.status == 429:
                raise  # Nothing is wrong with the spec.
            if isinstance(error, NotFound) and kind == "HTTPRoute":
                message = "spec.httpRoute needs the Gateway API's CRDs; install them, or use spec.ingress"
                raise Refusal("ApplyFailed", message) from error
            raise Refusal("ApplyFailed", f"{kind} {name}: {error}") from error
        self._view.note(result)
        self._applied[key] = (child, result["metadata"]["uid"], held_fields(result))
