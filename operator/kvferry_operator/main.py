"""Runs the operator. kopf does the watching; a handler only asks for a pass.

Only event handlers are used, and they return nothing: kopf's other kinds add finalizers and annotations, and results
land in status. Its peering elects no leader, so exactly one operator may watch a namespace.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import kopf
from urllib3.exceptions import HTTPError

from kvferry_operator.cluster import WATCHED_KINDS, ApiError, Cluster, NotFound, plural
from kvferry_operator.owner import INSTANCE, MANAGED_BY, MANAGER
from kvferry_operator.passes import Passes
from kvferry_operator.reconcile import Reconciler
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.spec import KIND, Manifest
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import configure_logging, log


def main(settings: OperatorSettings) -> None:
    configure_logging("operator", settings.log_level)
    tuning = _kopf_settings(settings)
    cluster, kinds = _connect(settings, tuning)
    passes = Passes(partial(Reconciler, cluster, settings))
    log.info("watching %s", f"namespace {settings.namespace}" if settings.namespace else "all namespaces")
    kopf.run(
        registry=_handlers(passes, kinds),
        settings=tuning,
        standalone=True,
        identity=MANAGER,  # type: ignore[arg-type]  # Its default needs the UID to have a name.
        clusterwide=settings.namespace is None,
        namespaces=[settings.namespace] if settings.namespace else [],
        liveness_endpoint=f"http://0.0.0.0:{settings.health_port}/healthz" if settings.health_port else None,
    )


class _NoDiffs(kopf.DiffBaseStorage):
    """Event handlers need no diff, and kopf's copy of each object for one was a quarter of the operator's work."""

    def build(self, **_: Any) -> Any:
        return None

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def _kopf_settings(settings: OperatorSettings) -> kopf.OperatorSettings:
    tuning = kopf.OperatorSettings()
    tuning.persistence.diffbase_storage = _NoDiffs()
    tuning.posting.enabled = False
    tuning.scanning.disabled = True  # It needs cluster-wide rights, and without them kopf silently watches nothing.
    tuning.watching.server_timeout = settings.watch_timeout
    tuning.watching.client_timeout = settings.watch_timeout + 5
    tuning.networking.request_timeout = _request_timeout(settings)
    for kind, version in WATCHED_KINDS.items():
        if kind != KIND:
            tuning.watching.label_selectors[version, kind] = f"{MANAGED_BY}={MANAGER}"
    return tuning


def _request_timeout(settings: OperatorSettings) -> int:
    return min(30, settings.watch_timeout + 5)


def _connect(settings: OperatorSettings, tuning: kopf.OperatorSettings) -> tuple[Cluster, list[str]]:
    """The cluster and the kinds it has. Fail now, by name, on whatever would leave a healthy-looking operator idle."""
    try:
        kopf.login_via_client(logger=log, settings=tuning)  # Sets up the kubernetes package as kopf will use it.
        cluster = Cluster(_request_timeout(settings))
        kinds = [kind for kind in WATCHED_KINDS if _has(cluster, kind, settings.namespace)]
    except kopf.LoginError as error:
        raise SetupError("found no cluster; run the operator in a pod, or set KUBECONFIG") from error
    except ApiError as error:
        raise SetupError(f"the API server refused the operator: {error}") from error
    except HTTPError as error:
        raise SetupError(f"cannot reach the API server: {error}") from error
    if KIND not in kinds:
        raise SetupError(f"the cluster has no {KIND} resource; install the chart, or apply crds/")
    return cluster, kinds


def _has(cluster: Cluster, kind: str, namespace: str | None) -> bool:
    try:
        cluster.find(kind, namespace, {INSTANCE: MANAGER})
    except NotFound:
        return False
    return True


def _handlers(passes: Passes[Reconciler], kinds: list[str]) -> kopf.OperatorRegistry:
    async def on_event(event: Any, **_: Any) -> None:
        manifest = event["object"]
        for name in _services(manifest):
            passes.request(manifest["metadata"]["namespace"], name).view.see(event["type"], manifest)

    async def on_exit(**_: Any) -> None:
        passes.stop()

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)
    kopf.on.cleanup(registry=registry)(on_exit)
    for kind in kinds:
        kopf.on.event(WATCHED_KINDS[kind], plural(kind), registry=registry)(on_event)
    return registry


def _services(manifest: Manifest) -> set[str]:
    """The services that an object concerns. A child's label may have been edited, and a pod has only its label."""
    metadata = manifest["metadata"]
    if manifest["kind"] == KIND:
        return {metadata["name"]}
    owners = {reference["name"] for reference in metadata.get("ownerReferences", []) if reference["kind"] == KIND}
    return (owners | {metadata.get("labels", {}).get(INSTANCE, "")}) - {""}
