"""Runs the operator. kopf does the watching; a handler only asks for a pass.

Only event handlers are used, and they return nothing: kopf's other kinds add finalizers and annotations, and results
land in status. Its peering elects no leader, so exactly one operator may watch a namespace.
"""

from __future__ import annotations

from typing import Any

import kopf
from kubernetes.dynamic.exceptions import DynamicApiError, ResourceNotFoundError
from urllib3.exceptions import HTTPError

from kvferry_operator.cluster import WATCHED_KINDS, Cluster, explain
from kvferry_operator.owner import INSTANCE, MANAGED_BY, MANAGER
from kvferry_operator.passes import Passes
from kvferry_operator.reconcile import Reconciler
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.spec import KIND
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import configure_logging, log


def main(settings: OperatorSettings) -> None:
    configure_logging("operator", settings.log_level)
    tuning = _kopf_settings(settings)
    cluster = _connect(settings, tuning)
    passes = Passes(lambda namespace, name: Reconciler(cluster, settings, namespace, name).run)
    log.info("watching %s", f"namespace {settings.namespace}" if settings.namespace else "all namespaces")
    kopf.run(
        registry=_handlers(passes),
        settings=tuning,
        standalone=True,
        identity=MANAGER,  # type: ignore[arg-type]  # Its default needs the UID to have a name.
        clusterwide=settings.namespace is None,
        namespaces=[settings.namespace] if settings.namespace else [],
        liveness_endpoint=f"http://0.0.0.0:{settings.health_port}/healthz" if settings.health_port else None,
    )


def _kopf_settings(settings: OperatorSettings) -> kopf.OperatorSettings:
    tuning = kopf.OperatorSettings()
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


def _connect(settings: OperatorSettings, tuning: kopf.OperatorSettings) -> Cluster:
    """Fail now, by name, on whatever would leave a healthy-looking operator with nothing to do."""
    try:
        kopf.login_via_client(logger=log, settings=tuning)  # Sets up the kubernetes package as kopf will use it.
        cluster = Cluster(_request_timeout(settings))
        for kind in WATCHED_KINDS:
            cluster.find(kind, settings.namespace, {INSTANCE: MANAGER})
    except kopf.LoginError as error:
        raise SetupError("found no cluster; run the operator in a pod, or set KUBECONFIG") from error
    except ResourceNotFoundError as error:
        raise SetupError(f"the cluster has no {KIND} resource; install the chart, or apply crds/") from error
    except DynamicApiError as error:
        raise SetupError(f"the API server refused the operator: {explain(error)}") from error
    except HTTPError as error:
        raise SetupError(f"cannot reach the API server: {error}") from error
    return cluster


def _handlers(passes: Passes) -> kopf.OperatorRegistry:
    async def on_service(namespace: Any, name: Any, **_: Any) -> None:
        passes.request(namespace, name)

    async def on_child(namespace: Any, labels: kopf.Labels, **_: Any) -> None:
        if INSTANCE in labels:
            passes.request(namespace, labels[INSTANCE])

    async def on_exit(**_: Any) -> None:
        passes.stop()

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)
    kopf.on.cleanup(registry=registry)(on_exit)
    for kind, version in WATCHED_KINDS.items():
        kopf.on.event(version, kind, registry=registry)(on_service if kind == KIND else on_child)
    return registry
