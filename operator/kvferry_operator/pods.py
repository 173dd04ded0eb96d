"""The pod template of each component, as a pure function of the spec.

Every pod meets the `restricted` Pod Security level, with a read-only root and under any non-root UID.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from kvferry_operator.credentials import API_KEY, FLEET_SECRET, REDIS_PASSWORD, Credentials, digest
from kvferry_operator.owner import Component, Owner
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.spec import GROUP, Manifest, Pods, Spec, Workers
from kvferry_protocol.settings import GatewaySettings, Role, WorkerSettings, env_name

ROLES: tuple[Role, ...] = ("prefill", "decode")
GATEWAY_PORT: int = GatewaySettings.model_fields["port"].default
WORKER_PORT: int = WorkerSettings.model_fields["port"].default
REDIS_PORT = 6379

_PROBE = {"periodSeconds": 2, "timeoutSeconds": 5}
_NEVER = 2**31 - 1  # failures: workers may load, or wait for a GPU, for any length of time
_MODEL_MOUNT = PurePosixPath("/model")
_SCRATCH = {"cache": "/cache", "tmp": "/tmp"}  # The image keeps its home and every cache under /cache.
# The config comes on stdin, which keeps the password out of the node's process list. Nothing is saved, since workers
# publish their pages again to an empty Redis.
_REDIS_SCRIPT = 'exec redis-server - <<END\nrequirepass "$REDIS_PASSWORD"\nsave ""\nEND\n'


@dataclass(frozen=True)
class Fleet:
    """Everything that a service's children are made from."""

    owner: Owner
    spec: Spec
    credentials: Credentials
    operator: OperatorSettings
    model_commit: str | None = None  # what the hub revision resolved to


def gateway_pod(fleet: Fleet) -> Manifest:
    spec = fleet.spec
    settings = {
        "served_model_name": spec.model.name,
        **spec.api.model_dump(exclude_unset=True, exclude_none=True),
        # Both roles are always named, so that scaling one to or from zero restarts no gateway.
        "workers": " ".join(f"{_address(fleet, role)}:{WORKER_PORT}" for role in ROLES),
    }
    container = {
        "args": ["gateway"],
        "env": [*_process_env(fleet, settings), _secret_env(fleet, env_name("api_key"), API_KEY)],
        "ports": [{"name": "http", "containerPort": GATEWAY_PORT}],
        # A gateway joins its Service once it has a decode worker, and stays when it loses them all: it then holds
        # requests for the next one, where a Service without endpoints would refuse them.
        "startupProbe": {"httpGet": {"path": "/health", "port": "http"}, **_PROBE, "failureThreshold": _NEVER},
        "readinessProbe": {"tcpSocket": {"port": "http"}, **_PROBE},
        # Proxies go on sending new requests for a moment after a pod is told to stop.
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
        "resources": _resources(spec.gateway, cpu="100m", memory="512Mi"),
    }
    return _with_model(fleet, _pod(fleet, "gateway", container, [API_KEY, FLEET_SECRET, REDIS_PASSWORD]))


def worker_pod(fleet: Fleet, role: Role) -> Manifest:
    workers: Workers = getattr(fleet.spec, role)
    settings = fleet.spec.engine.model_dump(exclude_unset=True) | workers.engine.model_dump(exclude_unset=True)
    resources = _resources(workers, cpu="250m", memory="1Gi")
    if workers.gpus:
        resources.setdefault("limits", {})[workers.gpu_resource] = workers.gpus
    # A worker that was given a GPU and cannot use it should say so, and not crawl along on the CPU.
    device = {"device": "cuda"} if workers.gpus else {}
    container = {
        "args": [role],
        "env": _process_env(fleet, device | settings),
        "ports": [{"name": "worker", "containerPort": WORKER_PORT}],
        # A worker listens only once it can serve, whatever its peers do. It needs no liveness probe, since it exits if
        # its step loop is stuck, so a load may take as long as it needs. It needs no preStop, since it tells the
        # gateways itself that it is draining.
        "readinessProbe": {"tcpSocket": {"port": "worker"}, **_PROBE},
        "resources": resources,
    }
    pod = _with_model(fleet, _pod(fleet, role, container, [FLEET_SECRET, REDIS_PASSWORD]))
    _mount(pod, {"name": "shm", "emptyDir": {"medium": "Memory"}}, "/dev/shm")
    if workers.gpus:
        pod["spec"]["tolerations"] = [{"key": workers.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}]
    return pod


def redis_pod(fleet: Fleet) -> Manifest:
    container = {
        "command": ["sh", "-c", _REDIS_SCRIPT],
        "env": [_secret_env(fleet, "REDIS_PASSWORD", REDIS_PASSWORD)],
        "ports": [{"name": "redis", "containerPort": REDIS_PORT}],
        "readinessProbe": {"tcpSocket": {"port": "redis"}, **_PROBE},
        "resources": _resources(fleet.spec.redis, cpu="50m", memory="64Mi"),
    }
    return _pod(fleet, "redis", container, [REDIS_PASSWORD])


def _pod(fleet: Fleet, component: Component, container: Manifest, secrets: list[str]) -> Manifest:
    spec = fleet.spec
    common = {
        "name": component,
        "image": spec.image or fleet.operator.image,
        "imagePullPolicy": spec.image_pull_policy or fleet.operator.image_pull_policy,
        "terminationMessagePolicy": "FallbackToLogsOnError",  # Status quotes the last line.
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pod: Manifest = {
        "metadata": {
            "labels": fleet.owner.labels(component),
            # Variables are read once, so a pod must be replaced when a secret of its own changes.
            "annotations": {f"{GROUP}/credentials": digest(fleet.credentials, secrets)},
        },
        "spec": {
            "containers": [common | container],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # A Service named kvferry would set KVFERRY_PORT.
            "terminationGracePeriodSeconds": 300,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        },
    }
    if spec.image_pull_secrets:
        pod["spec"]["imagePullSecrets"] = [secret.model_dump() for secret in spec.image_pull_secrets]
    for name, path in _SCRATCH.items():
        _mount(pod, {"name": name, "emptyDir": {}}, path)
    return pod


def _with_model(fleet: Fleet, pod: Manifest) -> Manifest:
    if fleet.spec.model.volume:
        # The whole volume and not a subPath, since the files in a hub cache are links to a folder further up.
        _mount(pod, {**fleet.spec.model.volume, "name": "model"}, str(_MODEL_MOUNT), readOnly=True)
    return pod


def _mount(pod: Manifest, volume: Manifest, path: str, **options: object) -> None:
    pod["spec"].setdefault("volumes", []).append(volume)
    mounts = pod["spec"]["containers"][0].setdefault("volumeMounts", [])
    mounts.append({"name": volume["name"], "mountPath": path, **options})


def _resources(pods: Pods, **default_requests: str) -> Manifest:
    return pods.resources.model_dump(exclude_defaults=True) if pods.resources else {"requests": default_requests}


def _address(fleet: Fleet, component: Component) -> str:
    return f"{fleet.owner.child_name(component)}.{fleet.owner.namespace}.svc"


def _process_env(fleet: Fleet, settings: Mapping[str, object]) -> list[Manifest]:
    model = fleet.spec.model
    settings = {
        "model": str(_MODEL_MOUNT / (model.path or "").lstrip("/")) if model.volume else model.name,
        "revision": fleet.model_commit or model.revision,
        "host": "0.0.0.0",
        "log_level": fleet.spec.log_level,
        **settings,
    }
    env = [
        *({"name": env_name(name), "value": _literal(value)} for name, value in settings.items() if value is not None),
        _secret_env(fleet, env_name("fleet_secret"), FLEET_SECRET),
        _secret_env(fleet, "REDIS_PASSWORD", REDIS_PASSWORD),
        {"name": env_name("redis_url"), "value": f"redis://:$(REDIS_PASSWORD)@{_address(fleet, 'redis')}:{REDIS_PORT}"},
    ]
    if model.token_secret_ref:
        env.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": model.token_secret_ref.model_dump()}})
    return env


def _secret_env(fleet: Fleet, variable: str, key: str) -> Manifest:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": fleet.owner.secret_name, "key": key}}}


def _literal(value: object) -> str:
    """A variable's value that reaches the process as written: the kubelet expands `$(NAME)` and halves `$$`."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return text.replace("$", "$$")
