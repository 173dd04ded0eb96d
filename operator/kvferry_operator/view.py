"""What the operator knows of one service: the resource, its children and its pods.

Watches and the answers to writes feed it, so a pass reads nothing from the API server. The two can arrive in either
order, so an object only ever moves to a later resourceVersion. A kind whose watch was broken is read anew.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import NamedTuple

from kvferry_operator.cluster import WATCHED_KINDS, Cluster, NotFound
from kvferry_operator.owner import Owner
from kvferry_operator.spec import KIND, Manifest

Key = tuple[str, str]  # (kind, name)


class _Entry(NamedTuple):
    version: int
    manifest: Manifest | None  # None once deleted, so that older news cannot bring it back


def key_of(manifest: Manifest) -> Key:
    return manifest["kind"], manifest["metadata"]["name"]


class View:
    """Safe to use from many threads. The manifests that it gives out are shared, and must not be changed."""

    def __init__(self, cluster: Cluster, namespace: str, name: str) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._name = name
        self._lock = threading.Lock()
        self._entries: dict[Key, _Entry] = {}
        self._doubted = set(WATCHED_KINDS)

    def see(self, change: str | None, manifest: Manifest) -> None:
        """Take an event of a watch. One without a type comes from a listing, which is silent on what was deleted."""
        with self._lock:
            if change is None:
                self._doubted.add(manifest["kind"])
            elif change == "ADDED" and manifest["kind"] == KIND and not self._entries:
                self._doubted.clear()  # A service that has only just been made has no children.
        self.note(manifest, deleted=change == "DELETED")

    def note(self, manifest: Manifest, *, deleted: bool = False) -> None:
        key, version = key_of(manifest), int(manifest["metadata"]["resourceVersion"])
        with self._lock:
            if key not in self._entries or self._entries[key].version <= version:
                self._entries[key] = _Entry(version, None if deleted else manifest)

    def doubt(self, kinds: Iterable[str] = WATCHED_KINDS) -> None:
        with self._lock:
            self._doubted.update(kinds)

    def resource(self) -> Manifest | None:
        self._refresh(KIND)
        entry = self._entries.get((KIND, self._name))
        return entry.manifest if entry else None

    def objects(self) -> dict[Key, Manifest]:
        """Everything that carries the service's name, whoever owns it."""
        for kind in WATCHED_KINDS:
            self._refresh(kind)
        with self._lock:
            return {key: entry.manifest for key, entry in self._entries.items() if entry.manifest}

    def _refresh(self, kind: str) -> None:
        with self._lock:
            if kind not in self._doubted:
                return
            self._doubted.remove(kind)
            before = {key: entry for key, entry in self._entries.items() if key[0] == kind}
        try:
            found = self._read(kind)
        except Exception:
            self.doubt([kind])
            raise
        for manifest in found:
            self.note(manifest)
        with self._lock:
            for key in before.keys() - set(map(key_of, found)):
                if self._entries[key] is before[key]:
                    del self._entries[key]

    def _read(self, kind: str) -> list[Manifest]:
        if kind == KIND:
            resource = self._cluster.get(KIND, self._namespace, self._name)
            return [resource] if resource else []
        try:
            return self._cluster.find(kind, self._namespace, Owner(self._namespace, self._name, "").labels())
        except NotFound:
            return []  # The Gateway API need not be installed.
