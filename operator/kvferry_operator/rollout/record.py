"""The pod templates that a service runs, and how far a rollout has come, as they are kept in the cluster.

Templates are stored as they were applied, so a newer operator that would render them otherwise restarts nothing. Each
state is a new ControllerRevision, written before the Deployments that follow from it. Since those cannot be edited, a
pass that read an outdated state cannot overwrite a newer one.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from hashlib import sha256
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from kvferry_operator.credentials import digest
from kvferry_operator.owner import COMPONENT, Owner
from kvferry_operator.pods import Fleet
from kvferry_operator.render import render
from kvferry_operator.spec import GROUP, Manifest, Spec
from kvferry_operator.status import Cause
from kvferry_protocol.settings import Role, env_name

KIND = "ControllerRevision"
NUDGE = f"{GROUP}/rollout"  # On the resource: any new value asks for a rollout.
_STAMP = f"{GROUP}/template"

Stage = Literal["prefill", "decode", "gateway", "rest"]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Revision(Stored):
    spec: Manifest | None  # what the templates were made from, if that is known
    nudge: str | None
    secrets: str  # a digest of the credentials that its pods read only once
    commit: str | None
    templates: dict[str, Manifest]  # by component

    @property
    def name(self) -> str:
        return _hash(self.templates)

    def ranks(self, role: Role) -> int:
        """How many devices each of the role's pods takes."""
        containers = self.templates[role]["spec"]["containers"]
        env = {each["name"]: each.get("value") for container in containers for each in container.get("env", [])}
        size = env.get(env_name("tensor_parallel_size")) or ""
        return int(size) if size.isdecimal() else 1


class Move(Stored):
    """A rollout under way. Components run `source` until their stage comes."""

    source: Revision
    target: Revision
    stage: Stage
    since: datetime  # when it last took a step
    returning: bool = False
    keep_prefill: int = 0  # how many prefill workers stay while the others are replaced
    keep_decode: int | None = None  # the same for decode, once it is clear that there is no room for one more
    lending: bool = False  # whether prefill has given up its room
    in_flux: bool = False  # whether a worker is leaving, or a Deployment has yet to follow this record


class Failure(Stored):
    revision: Revision
    cause: Cause


class Record(Stored):
    serving: Revision
    move: Move | None = None
    failure: Failure | None = None
    fallback: Revision | None = None  # the last good one, while no decode worker has run `serving`
    pinnable: bool = False  # It was started without the hub's answer, and no worker has loaded it yet.


def load(children: Mapping[tuple[str, str], Manifest]) -> tuple[int, Record | None]:
    """The newest record and its number."""
    found = [child for (kind, _), child in children.items() if kind == KIND]
    if not found:
        return 0, None
    newest = max(found, key=lambda child: child["revision"])
    return newest["revision"], Record.model_validate_json(newest["data"]["record"])


def store(owner: Owner, number: int, record: Record) -> Manifest:
    # One string, since the API server compares the bytes of `data` and does not keep the order of keys.
    text = json.dumps(record.model_dump(mode="json"), sort_keys=True)
    return owner.child(KIND, owner.child_name(f"rollout-{number}"), revision=number, data={"record": text})


def deployments(manifests: Iterable[Manifest]) -> dict[str, Manifest]:
    found = (manifest for manifest in manifests if manifest["kind"] == "Deployment")
    return {deployment["spec"]["selector"]["matchLabels"][COMPONENT]: deployment for deployment in found}


def stamp(pod: Manifest) -> str | None:
    """Tells which template a pod was made from. Templates that were adopted may have none."""
    return pod["metadata"].get("annotations", {}).get(_STAMP)


def fresh(resource: Manifest, fleet: Fleet, commit: str | None) -> Revision:
    templates = {
        component: _annotated(template, template["metadata"].get("annotations", {}) | {_STAMP: _hash(template)})
        for component, template in _templates(replace(fleet, model_commit=commit)).items()
    }
    return _revision(resource, fleet, resource["spec"], commit, templates)


def adopted(resource: Manifest, fleet: Fleet, children: Sequence[Manifest]) -> Revision:
    """What runs in a service that has no record, as after an upgrade from an operator that kept none."""
    status = resource.get("status", {})
    rollout = status.get("rollout", {})
    templates = dict(fresh(resource, fleet, rollout.get("modelCommit")).templates)  # for any that has been deleted
    for component, deployment in deployments(children).items():
        template = deployment["spec"]["template"]
        # The other annotations, such as that of `kubectl rollout restart`, must stay their writers' to change.
        ours = {name: text for name, text in template["metadata"].get("annotations", {}).items() if GROUP in name}
        templates[component] = _annotated(template, ours)
    reasons = {condition["reason"] for condition in status.get("conditions", [])}
    applied = (
        status.get("observedGeneration") == resource["metadata"]["generation"]
        and rollout.get("phase", "Complete") == "Complete"
        and reasons.isdisjoint({"ApplyFailed", "InvalidSpec", "NameTaken"})
    )
    return _revision(resource, fleet, resource["spec"] if applied else None, rollout.get("modelCommit"), templates)


def satisfies(revision: Revision, resource: Manifest, fleet: Fleet) -> bool:
    """Whether the user has asked for nothing since that shows in a pod.

    Both specs are rendered by this operator with its present settings, so a change in those is no difference.
    """
    if revision.nudge != nudge(resource) or revision.secrets != _secrets(fleet, revision.templates):
        return False
    if revision.spec == resource["spec"]:
        return True
    try:
        earlier = Spec.model_validate(revision.spec)
    except ValidationError:
        return False
    # The gateways of an operator without records do not know the autoscaler's key, and cannot start without a worker.
    if stamp(revision.templates["gateway"]) is None and (
        fleet.spec.prefill.max_replicas or fleet.spec.decode.max_replicas or fleet.spec.decode.replicas == 0
    ):
        return False
    return _templates(replace(fleet, spec=earlier)) == _templates(fleet)


def hub_model(spec: Manifest | None) -> tuple[str, str | None] | None:
    model = (spec or {}).get("model")
    return (model["name"], model.get("revision")) if model and not model.get("volume") else None


def nudge(resource: Manifest) -> str | None:
    return resource["metadata"].get("annotations", {}).get(NUDGE)


def _revision(
    resource: Manifest, fleet: Fleet, spec: Manifest | None, commit: str | None, templates: dict[str, Manifest]
) -> Revision:
    secrets = _secrets(fleet, templates)
    return Revision(spec=spec, nudge=nudge(resource), secrets=secrets, commit=commit, templates=templates)


def _secrets(fleet: Fleet, templates: Mapping[str, Manifest]) -> str:
    references = (
        variable.get("valueFrom", {}).get("secretKeyRef", {})
        for template in templates.values()
        for container in template["spec"]["containers"]
        for variable in container.get("env", [])
    )
    keys = {reference["key"] for reference in references if reference.get("name") == fleet.owner.secret_name}
    return digest(fleet.credentials, sorted(keys & fleet.credentials.keys()))


def _templates(fleet: Fleet) -> dict[str, Manifest]:
    return {component: child["spec"]["template"] for component, child in deployments(render(fleet)).items()}


def _annotated(template: Manifest, annotations: Mapping[str, str]) -> Manifest:
    return template | {"metadata": template["metadata"] | {"annotations": annotations}}


def _hash(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
