"""The children that a service should have, as a pure function of its spec.

A child holds only the fields that the operator means to own, so that server-side apply leaves the rest to others.
"""

from __future__ import annotations

from kvferry_operator.owner import COMPONENT, Component, Owner
from kvferry_operator.pods import (
    GATEWAY_PORT,
    REDIS_PORT,
    ROLES,
    WORKER_PORT,
    Fleet,
    gateway_pod,
    redis_pod,
    worker_pod,
)
from kvferry_operator.routes import public_url, routes
from kvferry_operator.spec import Manifest, Spec, Workers

_DNS_SECONDS = 30  # how long cluster DNS may hide a new worker from the gateways; an old one drains only after that
_ADD_FIRST = {"maxSurge": "25%", "maxUnavailable": 0}
_REMOVE_FIRST = {"maxSurge": 0, "maxUnavailable": 1}


def render(fleet: Fleet) -> list[Manifest]:
    owner, spec = fleet.owner, fleet.spec
    children = [owner.child("Secret", owner.secret_name, data=dict(fleet.credentials))]
    if spec.network_policy.enabled:
        children += _network_policies(owner)
    children += [
        _service(owner, owner.name, "gateway", "http", GATEWAY_PORT),
        # Headless, so that the name resolves to each ready worker: this is how gateways learn who is in the fleet.
        *(_service(owner, owner.child_name(role), role, "worker", WORKER_PORT, clusterIP="None") for role in ROLES),
    ]
    if not spec.redis.url_secret_ref:
        children += [
            _service(owner, owner.child_name("redis"), "redis", "redis", REDIS_PORT),
            _deployment(owner, "redis", redis_pod(fleet), 1, _REMOVE_FIRST),
        ]
    children.append(_deployment(owner, "gateway", gateway_pod(fleet), spec.gateway.replicas, _ADD_FIRST))
    for role in ROLES:
        workers: Workers = getattr(spec, role)
        # A new pod would wait forever for the GPU that the old one holds, if the cluster has none to spare.
        rollout = _REMOVE_FIRST if spec.gpus_of(role) else _ADD_FIRST
        deployment = _deployment(owner, role, worker_pod(fleet, role), workers.replicas, rollout)
        deployment["spec"]["minReadySeconds"] = _DNS_SECONDS
        children.append(deployment)
    # Redis has no budget, since no answer depends on it.
    children += [_disruption_budget(owner, "gateway"), *(_disruption_budget(owner, role) for role in ROLES)]
    return children + routes(owner, spec)


def url(owner: Owner, spec: Spec) -> str:
    return public_url(spec) or f"http://{owner.name}.{owner.namespace}.svc:{GATEWAY_PORT}"


def _deployment(owner: Owner, component: Component, pod: Manifest, replicas: int | None, rollout: Manifest) -> Manifest:
    spec = {
        "selector": {"matchLabels": owner.labels(component)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rollout},
        "progressDeadlineSeconds": 3600,
        "revisionHistoryLimit": 2,
        "template": pod,
    }
    counted = {} if replicas is None else {"replicas": replicas}
    return owner.child("Deployment", owner.child_name(component), component, spec=spec | counted)


def _service(owner: Owner, name: str, component: Component, port_name: str, port: int, **more: str) -> Manifest:
    ports = [{"name": port_name, "port": port, "targetPort": port_name}]
    return owner.child("Service", name, component, spec={"selector": owner.labels(component), "ports": ports, **more})


def _network_policies(owner: Owner) -> list[Manifest]:
    behind_gateway = {"key": COMPONENT, "operator": "NotIn", "values": ["gateway"]}
    internal = {
        "podSelector": {"matchLabels": owner.labels(), "matchExpressions": [behind_gateway]},
        "policyTypes": ["Ingress"],
        # Every port: each rank may have one, and NIXL picks its own. This rule is all that guards NIXL.
        "ingress": [{"from": [{"podSelector": {"matchLabels": owner.labels()}}]}],
    }
    public = {
        "podSelector": {"matchLabels": owner.labels("gateway")},
        "policyTypes": ["Ingress"],
        "ingress": [{"ports": [{"protocol": "TCP", "port": GATEWAY_PORT}]}],
    }
    return [
        owner.child("NetworkPolicy", owner.child_name("internal"), spec=internal),
        owner.child("NetworkPolicy", owner.child_name("gateway"), "gateway", spec=public),
    ]


def _disruption_budget(owner: Owner, component: Component) -> Manifest:
    spec = {
        "selector": {"matchLabels": owner.labels(component)},
        # One at a time and never none, so that a service with a single worker does not block a node's drain.
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return owner.child("PodDisruptionBudget", owner.child_name(component), component, spec=spec)
