"""Merges a user's pod template over the operator's, by the rules of Kubernetes' strategic merge patch.

It departs from them only where they would give a broken pod: tolerations add up, and of fields that exclude each other
the overlay's wins. What makes no sense is passed on as written, for the API server to refuse by name.
"""

from __future__ import annotations

from typing import Any

from kvferry_operator.spec import Manifest

_DIRECTIVE = "$patch"
# The lists in which the operator has entries, and what identifies an entry. Any other list is replaced.
_MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "ports": "containerPort",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
_EXCLUSIVE = ({"value", "valueFrom"}, {"exec", "grpc", "httpGet", "sleep", "tcpSocket"})


def merge(base: Manifest, overlay: Manifest) -> Manifest:
    """A null removes a field, and `$patch: delete` or `$patch: replace` does that to the object that holds it."""
    if overlay.get(_DIRECTIVE) == "replace":
        base = {}
    displaced = {name for group in _EXCLUSIVE if any(overlay.get(name) is not None for name in group) for name in group}
    result = {name: value for name, value in base.items() if name not in displaced or name in overlay}
    for name, value in overlay.items():
        if value is None or _deletes(value):
            result.pop(name, None)
        elif name != _DIRECTIVE:
            result[name] = _merge_field(name, result.get(name), value)
    return result


def _merge_field(name: str, base: Any, overlay: Any) -> Any:
    if isinstance(overlay, dict):
        return merge(base if isinstance(base, dict) else {}, overlay)
    if name == "tolerations" and isinstance(overlay, list):
        return [*(base or []), *overlay]
    if name in _MERGE_KEYS and isinstance(overlay, list) and all(isinstance(entry, dict) for entry in overlay):
        return _merge_entries(name, base or [], overlay)
    return overlay


def _merge_entries(name: str, base: list[Manifest], overlay: list[Manifest]) -> list[Manifest]:
    """The operator's entries stay first, so that its container is the default and `$(NAME)` finds its variables."""
    key, replace_all = _MERGE_KEYS[name], {_DIRECTIVE: "replace"}
    kept, added = [] if replace_all in overlay else list(base), []
    for entry in overlay:
        index = next((index for index, ours in enumerate(kept) if ours[key] == entry.get(key)), None)
        if index is None:
            if entry != replace_all and not _deletes(entry):
                added.append(merge({}, entry))
        elif _deletes(entry):
            del kept[index]
        else:
            other_source = name == "volumes" and not entry.keys() <= kept[index].keys()
            kept[index] = merge({} if other_source else kept[index], entry)
    return kept + added


def _deletes(value: object) -> bool:
    return isinstance(value, dict) and value.get(_DIRECTIVE) == "delete"
