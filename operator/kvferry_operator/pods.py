"""The pod template of each component, as a pure function of the spec.

Every pod meets the `restricted` Pod Security level, with a read-only root and under any non-root UID. Only RDMA
and a user's overlay or volume can change that.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from kvferry_operator.credentials import API_KEY, FLEET_SECRET, OPERATOR_KEY, REDIS_PASSWORD, Credentials, digest
from kvferry_operator.overlay import merge
from kvferry_operator.owner import Component, Owner
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.spec import GROUP, DiskCache, Manifest, Pods, Rdma, Spec, Workers
from kvferry_protocol.settings import GatewaySettings, Role, WorkerSettings, env_name

ROLES: tuple[Role, ...] = ("prefill", "decode")
GATEWAY_PORT: int = GatewaySettings.model_fields["port"].default
WORKER_PORT: int = WorkerSettings.model_fields["port"].default
REDIS_PORT = 6379

_PROBE = {"periodSeconds": 2, "timeoutSeconds": 5}
_NEVER = 2**31 - 1  # failures: a download may take any length of time
_MODEL_MOUNT = PurePosixPath("/model")
_KEYS_MOUNT = PurePosixPath("/keys")
_HUB_MOUNT = "/hub"
_DISK_MOUNT = "/kv"
_IMAGE_GROUP = 10001
_WAKE_SECONDS = 600
_SCRATCH = {"cache": "/cache", "tmp": "/tmp"}  # The image keeps its home and every cache under /cache.
# The config comes on stdin, which keeps the password out of the node's process list. Nothing is saved, since workers
# publish their pages again to an empty Redis.
_REDIS_SCRIPT = 'exec redis-server - <<END\nrequirepass "$REDIS_PASSWORD"\nsave ""\nEND\n'
# Kubernetes gives an added capability only to root. Any other user gets it from the image's copy of setpriv, which has
# it as a file capability and hands it on. The loader clears the library path of such a program, so that is set again.
_LOCKING_SCRIPT = (
    "exec setpriv-ipc-lock --inh-caps=+ipc_lock --ambient-caps=+ipc_lock "
    'env ${LD_LIBRARY_PATH:+"LD_LIBRARY_PATH=$LD_LIBRARY_PATH"} kvferry "$@"'
)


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
        "wake_timeout": _wake_seconds(spec),
    }
    own_keys = [OPERATOR_KEY] if spec.tenants_secret_ref else [OPERATOR_KEY, API_KEY]
    sources = [_secret_files(fleet.owner.secret_name, {key: key for key in own_keys})]
    settings["api_key_file"] = " ".join(str(_KEYS_MOUNT / key) for key in own_keys)
    if tenants := spec.tenants_secret_ref:
        sources.append(_secret_files(tenants.name, {tenants.key: "tenants"}))
        settings["tenants_file"] = str(_KEYS_MOUNT / "tenants")
    container = {
        # An image that is too old to read key files ignores the variable, and would never be ready. The flag stops it.
        "args": ["gateway", *(f"--api-key-file={_KEYS_MOUNT / key}" for key in own_keys)],
        "env": _process_env(fleet, settings),
        "ports": [{"name": "http", "containerPort": GATEWAY_PORT}],
        # A gateway is in its Service with or without workers: it holds requests for the next one, and so wakes a
        # service that has scaled to zero, where a Service without endpoints would refuse them.
        "startupProbe": {"httpGet": {"path": "/live", "port": "http"}, **_PROBE, "failureThreshold": _NEVER},
        "readinessProbe": {"tcpSocket": {"port": "http"}, **_PROBE},
        # Proxies go on sending new requests for a moment after a pod is told to stop.
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
        "resources": _resources(spec.gateway, cpu="100m", memory="512Mi"),
    }
    pod = _with_model(fleet, _pod(fleet, "gateway", container, [FLEET_SECRET, REDIS_PASSWORD]))
    # Keys are files, which the kubelet updates and the gateway reloads, so changing them restarts nothing.
    _mount(pod, {"name": "keys", "projected": {"sources": sources}}, str(_KEYS_MOUNT), readOnly=True)
    return _overlaid(pod, spec.gateway)


def worker_pod(fleet: Fleet, role: Role) -> Manifest:
    workers: Workers = getattr(fleet.spec, role)
    engine, gpus = fleet.spec.engine_of(role), fleet.spec.gpus_of(role)
    settings, ranks = engine.model_dump(exclude_unset=True), engine.tensor_parallel_size
    if workers.disk_cache:
        settings |= {"disk_cache_dir": _DISK_MOUNT, "disk_cache_size": workers.disk_cache.size}
    resources = _resources(workers, cpu=f"{250 * ranks}m", memory=f"{ranks}Gi")
    if gpus:
        resources.setdefault("limits", {})[workers.gpu_resource] = gpus
    # A worker that was given a GPU and cannot use it should say so, and not crawl along on the CPU.
    device = {"device": "cuda"} if gpus else {}
    # With data-parallel attention every rank listens. Gateways learn the later ports from the first, not from DNS.
    port_names = ["worker", *(f"rank-{rank}" for rank in range(1, ranks) if engine.enable_dp_attention)]
    container = {
        "args": [role],
        "env": _process_env(fleet, device | settings),
        "ports": [{"name": name, "containerPort": WORKER_PORT + rank} for rank, name in enumerate(port_names)],
        # A worker listens only once it can serve, whatever its peers do. It needs no liveness probe, since it exits if
        # its step loop is stuck, so a load may take as long as it needs. It needs no preStop, since it tells the
        # gateways itself that it is draining.
        "readinessProbe": {"tcpSocket": {"port": "worker"}, **_PROBE},
        "resources": resources,
    }
    pod = _with_model(fleet, _pod(fleet, role, container, [FLEET_SECRET, REDIS_PASSWORD]))
    # Ranks exchange tensors there where their GPUs cannot reach each other, and a container's own has only 64 MiB.
    shm_size = {"sizeLimit": f"{ranks}Gi"} if ranks > 1 else {}
    _mount(pod, {"name": "shm", "emptyDir": {"medium": "Memory", **shm_size}}, "/dev/shm")
    if gpus:
        pod["spec"]["tolerations"] = [{"key": workers.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}]
    if workers.disk_cache:
        _add_disk_cache(pod, workers.disk_cache)
    if fleet.spec.rdma:
        _add_rdma(pod, fleet.spec.rdma)
    return _overlaid(pod, workers)


def redis_pod(fleet: Fleet) -> Manifest:
    container = {
        "command": ["sh", "-c", _REDIS_SCRIPT],
        "env": [_secret_env(fleet, "REDIS_PASSWORD", REDIS_PASSWORD)],
        "ports": [{"name": "redis", "containerPort": REDIS_PORT}],
        "readinessProbe": {"tcpSocket": {"port": "redis"}, **_PROBE},
        "resources": _resources(fleet.spec.redis, cpu="50m", memory="64Mi"),
    }
    return _overlaid(_pod(fleet, "redis", container, [REDIS_PASSWORD]), fleet.spec.redis)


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
    if pull_secrets := [secret.name for secret in spec.image_pull_secrets] or fleet.operator.service_pull_secrets:
        pod["spec"]["imagePullSecrets"] = [{"name": name} for name in pull_secrets]
    for name, path in _SCRATCH.items():
        _mount(pod, {"name": name, "emptyDir": {}}, path)
    return pod


def _with_model(fleet: Fleet, pod: Manifest) -> Manifest:
    if fleet.spec.model.volume:
        # The whole volume and not a subPath, since the files in a hub cache are links to a folder further up.
        _mount(pod, {**fleet.spec.model.volume, "name": "model"}, str(_MODEL_MOUNT), readOnly=True)
    if fleet.spec.model.cache:
        # The hub client locks each file there, so one pod downloads it while the others wait.
        _mount_writable(pod, {**fleet.spec.model.cache, "name": "hub"}, _HUB_MOUNT)
    return pod


def _add_disk_cache(pod: Manifest, cache: DiskCache) -> None:
    if cache.volume:
        _mount_writable(pod, {**cache.volume, "name": "kv"}, _DISK_MOUNT)
        return
    _mount(pod, {"name": "kv", "emptyDir": {}}, _DISK_MOUNT)
    resources = pod["spec"]["containers"][0]["resources"]
    if not any("ephemeral-storage" in amounts for amounts in resources.values()):
        # A node that runs short of disk first evicts the pods that use more than they asked for.
        resources.setdefault("requests", {})["ephemeral-storage"] = str(cache.size)


def _add_rdma(pod: Manifest, rdma: Rdma) -> None:
    """UCX finds the devices by itself, and prefers them to TCP once it may lock the slab."""
    container = pod["spec"]["containers"][0]
    container["resources"].setdefault("limits", {})[rdma.resource] = rdma.count
    container["command"] = ["tini", "--", "sh", "-c", _LOCKING_SCRIPT, "kvferry"]
    container["securityContext"]["capabilities"]["add"] = ["IPC_LOCK"]
    container["securityContext"]["allowPrivilegeEscalation"] = True  # or file capabilities are ignored


def _overlaid(pod: Manifest, pods: Pods) -> Manifest:
    if not pods.pod_template:
        return pod
    merged = merge(pod, pods.pod_template.model_dump())
    return merge(merged, {"metadata": pod["metadata"]})  # Selectors, and so the NetworkPolicy, depend on our labels.


def _wake_seconds(spec: Spec) -> float:
    if spec.autoscaling.wake_seconds:
        return spec.autoscaling.wake_seconds
    chosen = "restart_timeout" in spec.api.model_fields_set and spec.decode.min_replicas > 0
    return spec.api.restart_timeout if chosen else _WAKE_SECONDS


def _mount_writable(pod: Manifest, volume: Manifest, path: str) -> None:
    _mount(pod, volume, path)
    # A new volume belongs to root, until the kubelet hands it to this group.
    pod["spec"]["securityContext"] |= {"fsGroup": _IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}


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
        *_redis_env(fleet),
    ]
    if model.token_secret_ref:
        env.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": model.token_secret_ref.model_dump()}})
    if model.cache:
        env.append({"name": "HF_HUB_CACHE", "value": _HUB_MOUNT})
    if fleet.operator.hub_endpoint and not model.volume:
        env.append({"name": "HF_ENDPOINT", "value": _literal(fleet.operator.hub_endpoint)})
    return env


def _redis_env(fleet: Fleet) -> list[Manifest]:
    if outside := fleet.spec.redis.url_secret_ref:
        return [{"name": env_name("redis_url"), "valueFrom": {"secretKeyRef": outside.model_dump()}}]
    return [
        _secret_env(fleet, "REDIS_PASSWORD", REDIS_PASSWORD),
        {"name": env_name("redis_url"), "value": f"redis://:$(REDIS_PASSWORD)@{_address(fleet, 'redis')}:{REDIS_PORT}"},
    ]


def _secret_files(secret: str, paths: Mapping[str, str]) -> Manifest:
    return {"secret": {"name": secret, "items": [{"key": key, "path": path} for key, path in paths.items()]}}


def _secret_env(fleet: Fleet, variable: str, key: str) -> Manifest:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": fleet.owner.secret_name, "key": key}}}


def _literal(value: object) -> str:
    """A variable's value that reaches the process as written: the kubelet expands `$(NAME)` and halves `$$`."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return text.replace("$", "$$")
