"""How clients outside the cluster reach a service: an Ingress or an HTTPRoute that neither buffers nor cuts streams."""

from __future__ import annotations

from kvferry_operator.owner import Owner
from kvferry_operator.pods import GATEWAY_PORT
from kvferry_operator.spec import HttpRoute, Ingress, Manifest, Spec

_STREAM_SECONDS = 3600
# An answer may stream for many minutes, and a prompt may be megabytes long; the gateway has its own limit on that.
# Traefik needs nothing.
_STREAMING = {
    "nginx.ingress.kubernetes.io/proxy-buffering": "off",
    "nginx.ingress.kubernetes.io/proxy-request-buffering": "off",
    "nginx.ingress.kubernetes.io/proxy-body-size": "0",
    "nginx.ingress.kubernetes.io/proxy-read-timeout": f"{_STREAM_SECONDS}",
    "nginx.ingress.kubernetes.io/proxy-send-timeout": f"{_STREAM_SECONDS}",
    "nginx.org/proxy-buffering": "false",
    "nginx.org/client-max-body-size": "0",
    "nginx.org/proxy-read-timeout": f"{_STREAM_SECONDS}s",
    "haproxy.org/timeout-server": f"{_STREAM_SECONDS}s",
    "haproxy-ingress.github.io/timeout-server": f"{_STREAM_SECONDS}s",
    "haproxy.router.openshift.io/timeout": f"{_STREAM_SECONDS}s",
    "projectcontour.io/response-timeout": f"{_STREAM_SECONDS}s",
}
_PUBLIC_PATHS = ("/v1", "/health", "/fleet")  # /metrics needs no key, so it stays inside the cluster.


def routes(owner: Owner, spec: Spec) -> list[Manifest]:
    children = [_ingress(owner, spec.ingress)] if spec.ingress else []
    return [*children, _http_route(owner, spec.http_route)] if spec.http_route else children


def public_url(spec: Spec) -> str | None:
    if spec.ingress:
        return f"{'https' if spec.ingress.tls_secret_ref else 'http'}://{spec.ingress.host}"
    if route := spec.http_route:
        return next((f"{route.scheme}://{host}" for host in route.hostnames if not host.startswith("*")), None)
    return None


def _ingress(owner: Owner, ingress: Ingress) -> Manifest:
    backend = {"service": {"name": owner.name, "port": {"name": "http"}}}
    paths = [{"path": path, "pathType": "Prefix", "backend": backend} for path in _PUBLIC_PATHS]
    spec: Manifest = {"rules": [{"host": ingress.host, "http": {"paths": paths}}]}
    if ingress.class_name:
        spec["ingressClassName"] = ingress.class_name
    if ingress.tls_secret_ref:
        spec["tls"] = [{"hosts": [ingress.host], "secretName": ingress.tls_secret_ref.name}]
    child = owner.child("Ingress", owner.name, "gateway", spec=spec)
    child["metadata"]["annotations"] = _STREAMING | ingress.annotations
    return child


def _http_route(owner: Owner, route: HttpRoute) -> Manifest:
    rule: Manifest = {
        "matches": [{"path": {"type": "PathPrefix", "value": path}} for path in _PUBLIC_PATHS],
        "backendRefs": [{"name": owner.name, "port": GATEWAY_PORT}],
    }
    if route.timeout_seconds:  # Envoy would otherwise end an answer after 15 s.
        rule["timeouts"] = {"request": f"{route.timeout_seconds}s"}
    spec = route.model_dump(by_alias=True, include={"parent_refs", "hostnames"}, exclude_defaults=True)
    child = owner.child("HTTPRoute", owner.name, "gateway", spec=spec | {"rules": [rule]})
    if route.annotations:
        child["metadata"]["annotations"] = dict(route.annotations)
    return child
