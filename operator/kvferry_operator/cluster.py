"""The operator's only way to read and write the cluster: plain dictionaries, and a time limit on every request.

The kubernetes package supplies the credentials and the connections. Its generated calls are not used, since they cost
more than the requests that they make.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from kubernetes.client import ApiClient, Configuration

from kvferry_operator.owner import CHILD_KINDS, MANAGER
from kvferry_operator.spec import API_VERSION, KIND, Manifest

WATCHED_KINDS = {KIND: API_VERSION, "Pod": "v1", **CHILD_KINDS}
AUTOSCALER = "kvferry-autoscaler"  # the field manager of replica counts that the spec leaves open
CONNECTIONS = 512  # opened as needed; so many that services stuck on a webhook leave some for the rest

_VERSIONS = WATCHED_KINDS | {"Event": "v1"}


class ApiError(Exception):
    """The API server's refusal, in its own words."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NotFound(ApiError):
    """There is no such object, or no such kind."""


class Conflict(ApiError):
    """The object is not the one that the request was meant for."""


def plural(kind: str) -> str:
    return kind.lower().removesuffix("y") + {"y": "ies", "s": "es"}.get(kind[-1], "s")


class Cluster:
    """Safe to use from many threads."""

    def __init__(self, timeout_seconds: int) -> None:
        self._configuration = Configuration.get_default_copy()
        self._configuration.connection_pool_maxsize = CONNECTIONS
        self._client = ApiClient(self._configuration)
        self._timeout_seconds = timeout_seconds

    def get(self, kind: str, namespace: str, name: str) -> Manifest | None:
        try:
            return self._request("GET", _path(kind, namespace, name))
        except NotFound:
            return None

    def find(self, kind: str, namespace: str | None, labels: Mapping[str, str]) -> list[Manifest]:
        """Raises NotFound if the cluster does not have the kind."""
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        items = self._request("GET", _path(kind, namespace), fields={"labelSelector": selector})["items"]
        return [item | {"apiVersion": _VERSIONS[kind], "kind": kind} for item in items]

    def apply(self, manifest: Manifest, manager: str = MANAGER) -> Manifest:
        return self._apply(manifest, manager)

    def apply_status(self, resource: Manifest, status: Manifest) -> Manifest:
        metadata = {field: resource["metadata"][field] for field in ("name", "namespace", "uid")}
        manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "status": status}
        return self._apply(manifest, MANAGER, "status")

    def scale(self, deployment: Manifest, replicas: int) -> None:
        """Raises Conflict if the Deployment has changed since it was read."""
        metadata = deployment["metadata"]
        change = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "spec": {"replicas": replicas}}
        path = _path("Deployment", metadata["namespace"], metadata["name"], "scale")
        self._request("PATCH", f"{path}?fieldManager={AUTOSCALER}", change, "merge-patch+json")

    def create(self, manifest: Manifest) -> None:
        self._request("POST", _path(manifest["kind"], manifest["metadata"]["namespace"]), manifest)

    def delete(self, kind: str, manifest: Manifest) -> None:
        metadata = manifest["metadata"]
        only_this_one = {"preconditions": {"uid": metadata["uid"]}}
        with suppress(NotFound):
            self._request("DELETE", _path(kind, metadata["namespace"], metadata["name"]), only_this_one)

    def _apply(self, manifest: Manifest, manager: str, *subresource: str) -> Manifest:
        metadata = manifest["metadata"]
        path = _path(manifest["kind"], metadata["namespace"], metadata["name"], *subresource)
        return self._request("PATCH", f"{path}?fieldManager={manager}&force=true", manifest, "apply-patch+yaml")

    def _request(
        self, method: str, path: str, body: Manifest | None = None, form: str = "json", **options: Any
    ) -> Manifest:
        headers = {
            "Accept": "application/json",
            "Content-Type": f"application/{form}",
            "User-Agent": MANAGER,
        }
        # Asked for each time, since a pod's token is renewed.
        for credential in self._configuration.auth_settings().values():
            headers[credential["key"]] = credential["value"]
        if body is not None:
            options["body"] = msgspec.json.encode(body)
        response = self._client.rest_client.pool_manager.request(
            method, self._configuration.host + path, headers=headers, timeout=self._timeout_seconds, **options
        )
        if response.status < 300:
            return msgspec.json.decode(response.data)
        try:
            message = msgspec.json.decode(response.data)["message"]
        except (msgspec.DecodeError, KeyError, TypeError):
            message = f"{response.status} {response.reason}"
        raise {404: NotFound, 409: Conflict}.get(response.status, ApiError)(response.status, message)


def _path(kind: str, namespace: str | None, *rest: str) -> str:
    version = _VERSIONS[kind]
    scope = ("namespaces", namespace) if namespace else ()
    return "/".join(("/apis" if "/" in version else "/api", version, *scope, plural(kind), *rest))
