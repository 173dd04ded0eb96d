"""How a service names, labels and recognises its children. Selectors are immutable, so these labels never change."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kvferry_operator.spec import API_VERSION, KIND, Manifest

Component = Literal["gateway", "prefill", "decode", "redis"]

MANAGER = "kvferry-operator"
MANAGED_BY = "app.kubernetes.io/managed-by"
INSTANCE = "app.kubernetes.io/instance"
COMPONENT = "app.kubernetes.io/component"
LONGEST_NAME = 63 - len("-prefill")

# Every kind of child, in the order in which they are made: no pod starts before its Secret and its NetworkPolicy.
CHILD_KINDS = {
    "Secret": "v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "Service": "v1",
    "ControllerRevision": "apps/v1",
    "Deployment": "apps/v1",
    "PodDisruptionBudget": "policy/v1",
    "Ingress": "networking.k8s.io/v1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
}


@dataclass(frozen=True)
class Owner:
    """One InferenceService. One that is deleted and made again is another owner."""

    namespace: str
    name: str
    uid: str

    @property
    def secret_name(self) -> str:
        return self.child_name("keys")

    def child_name(self, suffix: str) -> str:
        return f"{self.name}-{suffix}"

    def labels(self, component: Component | None = None) -> dict[str, str]:
        labels = {"app.kubernetes.io/name": "kvferry", MANAGED_BY: MANAGER, INSTANCE: self.name}
        return labels | {COMPONENT: component} if component else labels

    def child(self, kind: str, name: str, component: Component | None = None, **body: object) -> Manifest:
        reference = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "name": self.name,
            "uid": self.uid,
            "controller": True,
            "blockOwnerDeletion": True,
        }
        metadata = {
            "name": name,
            "namespace": self.namespace,
            "labels": self.labels(component),
            "ownerReferences": [reference],
        }
        return {"apiVersion": CHILD_KINDS[kind], "kind": kind, "metadata": metadata, **body}

    def owns(self, manifest: Manifest) -> bool:
        return any(reference["uid"] == self.uid for reference in manifest["metadata"].get("ownerReferences", []))
