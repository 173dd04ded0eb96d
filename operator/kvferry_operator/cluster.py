"""The operator's only way to read and write the cluster: plain dictionaries, and a time limit on every request."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kubernetes.client import ApiClient
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import DynamicApiError, NotFoundError

from kvferry_operator.owner import CHILD_KINDS, MANAGER
from kvferry_operator.spec import API_VERSION, KIND, Manifest

WATCHED_KINDS = {KIND: API_VERSION, "Pod": "v1", **CHILD_KINDS}


class Cluster:
    def __init__(self, timeout_seconds: int) -> None:
        self._client = DynamicClient(ApiClient())
        # Looked up now, since discovery is not safe across threads.
        self._kinds = {
            kind: self._client.resources.get(api_version=version, kind=kind) for kind, version in WATCHED_KINDS.items()
        }
        self._options: dict[str, Any] = {
            "_request_timeout": timeout_seconds,
            "serializer": lambda _client, body: body,
        }

    def get(self, kind: str, namespace: str, name: str) -> Manifest | None:
        try:
            return self._kinds[kind].get(name=name, namespace=namespace, **self._options)
        except NotFoundError:
            return None

    def find(self, kind: str, namespace: str | None, labels: Mapping[str, str]) -> list[Manifest]:
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        return self._kinds[kind].get(namespace=namespace, label_selector=selector, **self._options)["items"]

    def apply(self, manifest: Manifest) -> Manifest:
        return self._apply(self._kinds[manifest["kind"]], manifest)

    def apply_status(self, resource: Manifest, status: Manifest) -> None:
        metadata = {field: resource["metadata"][field] for field in ("name", "namespace", "uid")}
        manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "status": status}
        with suppress(NotFoundError):
            self._apply(self._kinds[KIND].subresources["status"], manifest)

    def delete(self, kind: str, manifest: Manifest) -> None:
        metadata = manifest["metadata"]
        only_this_one = {"preconditions": {"uid": metadata["uid"]}}
        with suppress(NotFoundError):
            self._kinds[kind].delete(metadata["name"], metadata["namespace"], body=only_this_one, **self._options)

    def _apply(self, endpoint: Any, manifest: Manifest) -> Manifest:
        return self._client.server_side_apply(
            endpoint, manifest, field_manager=MANAGER, force_conflicts=True, **self._options
        )


def explain(error: DynamicApiError) -> str:
    """The API server's own words, without the headers and traceback that the client adds."""
    try:
        return json.loads(error.body)["message"]
    except (TypeError, ValueError, KeyError):
        return f"{error.status} {error.reason}"
