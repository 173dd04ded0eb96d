"""The stages of a rollout, as pure functions of its record and the pods.

A gateway may be unable to use the workers of another revision, so the order keeps a matching pair at all times:

    prefill   is replaced. Decode does both phases meanwhile, so a broken revision costs nothing here.
    decode    gets new workers beside the old ones. If there is no room, prefill or one old worker gives up its own.
    gateway   is replaced, and the old gateways finish their streams.
    rest      replaces the old decode workers and Redis.

On a single GPU no two decode workers can overlap: the new gateways come first, and queue for the new worker. Going back
is the same with the revisions swapped. No stage sets replicas, which may belong to an autoscaler.
"""

from __future__ import annotations

from typing import Any, TypeVar, get_args

from kvferry_operator.rollout.record import Failure, Move, Record, Revision, Stage, stamp
from kvferry_operator.rollout.scene import Scene
from kvferry_operator.spec import GROUP, Manifest
from kvferry_operator.status import Cause

_T = TypeVar("_T", Move, Record)

_STAGES: tuple[Stage, ...] = get_args(Stage)
_DNS_SECONDS = 30  # for which a new worker may be hidden from the gateways
_ROOM_SECONDS = 15  # for the scheduler to use room that has just been made
_UNPLACED_SECONDS = 600  # enough for a cluster to add a node
_UNPLACED_OUTAGE_SECONDS = 60  # the same while requests queue
_PATIENCE_SECONDS = 300  # how long a newer spec waits for a rollout that takes no step
_STALL_SECONDS = 3600
_FOREVER_SECONDS = 2**31 - 2
# The scheduler's and the quota's words for a pod that would fit if another one left.
_CROWDED = ("Insufficient", "Too many pods", "anti-affinity", "free ports", "exceeded quota")


def begin(record: Record, target: Revision, scene: Scene) -> Record:
    # A decode worker that waits for a node would take the room that an old prefill worker leaves.
    tries_prefill = scene.ready("prefill") and not any(pod.unplaced for pod in scene.of("decode"))
    # Larger prefill workers may fit only in the room that smaller decode workers will leave.
    source = record.serving
    takes_from_decode = target.ranks("prefill") > source.ranks("prefill") and target.ranks("decode") < source.ranks(
        "decode"
    )
    move = Move(
        source=source,
        target=target,
        stage="prefill" if tries_prefill and not takes_from_decode else "decode",
        since=scene.now,
        keep_prefill=max(scene.ready("prefill") - 1, 0),
    )
    return Record(serving=record.serving, move=move, fallback=record.fallback)


def prove(record: Record, scene: Scene) -> Record:
    """A revision that came while decode was at zero is judged by its first decode worker."""
    if not record.fallback or record.move:
        return record
    pods = scene.new("decode", record.serving)
    if any(pod.ready for pod in pods):
        return _with(record, fallback=None)
    if fault := next((pod.fault for pod in pods if pod.fault), None):
        back = Move(source=record.serving, target=record.fallback, stage="rest", since=scene.now, returning=True)
        return Record(serving=record.fallback, move=back, failure=Failure(revision=record.serving, cause=fault))
    return record


def advance(record: Record, scene: Scene, *, outdated: bool, decode_has_gpus: bool) -> Record:
    """Take one step, if one is due. `outdated` says that the spec has changed since the rollout began."""
    move = record.move
    assert move
    # Waits are counted from when the last step took effect, however long a drain took or the operator was away.
    if move.in_flux != (in_flux := scene.draining or not _applied(record, scene)):
        return _with(record, move=_with(move, in_flux=in_flux, since=scene.now))
    if fault := _fault(move, scene):
        if move.returning:  # Order has not helped, and the Deployments may do what they can.
            return _with(record, move=None)
        return _with(record, move=_back(move, scene), failure=Failure(revision=move.target, cause=fault))
    if outdated and not move.returning:
        # Never three revisions at once. New gateways may hold requests that only their own workers can answer, so from
        # their stage on the rollout goes to its end, unless it seems stuck.
        pair = all(any(pod.ready for pod in scene.new(each, move.target)) for each in ("gateway", "decode"))
        if move.stage in ("prefill", "decode") or (not pair and scene.seconds_since(move.since) >= _PATIENCE_SECONDS):
            return _with(record, move=_back(move, scene))
    if not _done(move, scene):
        return _with(record, move=_make_room(move, scene, decode_has_gpus))
    if move.stage == "rest":
        untried = not move.returning and _changes(move, "decode") and not scene.replicas["decode"]
        fallback = record.fallback or (move.source if untried else None)
        return _with(record, serving=move.target, move=None, fallback=fallback)
    return _with(record, move=_with(move, stage=_STAGES[_STAGES.index(move.stage) + 1], since=scene.now))


def shape(record: Record, component: str, scene: Scene) -> Manifest:
    """The fields of a component's Deployment that differ from what is rendered."""
    move = record.move
    revision = record.serving
    if move:
        # Redis is the last to change and the first to come back, so it never runs a revision that is being undone.
        own_stage = component if component in _STAGES else _STAGES[0 if move.returning else -1]
        revision = move.target if _STAGES.index(move.stage) >= _STAGES.index(own_stage) else move.source
    if (template := revision.templates.get(component)) is None:
        return {}
    fields: Manifest = {"template": template}
    replicas = scene.replicas[component]
    if move and component == "prefill":
        if move.lending:
            # A gated pod is never scheduled. Scaling to zero would take the count away from whoever owns it.
            gates = [*template["spec"].get("schedulingGates", []), {"name": f"{GROUP}/rollout"}]
            fields["template"] = template | {"spec": template["spec"] | {"schedulingGates": gates}}
        fields |= _strategy(0, max(replicas - (0 if move.lending else move.keep_prefill), 1))
    elif move and component == "decode" and move.stage != "prefill" and _changes(move, "decode"):
        keep = move.keep_decode
        spares_all = keep is None or (keep == 0 and move.stage != "rest")
        # With another model, the new workers alone take all traffic once the gateways have changed.
        models = [(each.spec or {}).get("model") for each in (move.source, move.target)]
        surge = "25%" if models[0] == models[1] else "100%"
        fields |= _strategy(surge, 0 if spares_all else max(replicas - (keep or 0), 1))
        if move.stage != "rest":
            # The new workers serve, but the Deployment does not count them, and so keeps the old ones.
            fields |= {"minReadySeconds": _FOREVER_SECONDS, "progressDeadlineSeconds": _FOREVER_SECONDS + 1}
    return fields


def _applied(record: Record, scene: Scene) -> bool:
    def marks(spec: Manifest) -> object:
        return stamp(spec["template"]), spec["template"]["spec"].get("schedulingGates"), spec["strategy"]

    return all(marks(live | shape(record, component, scene)) == marks(live) for component, live in scene.specs.items())


def _done(move: Move, scene: Scene) -> bool:
    if move.stage == "decode":
        if move.keep_decode == 0 or not _changes(move, "decode") or not scene.replicas["decode"]:
            return True
        new = scene.new("decode", move.target)
        known = any((pod.ready_seconds or 0) >= _DNS_SECONDS for pod in new)
        return known and (move.returning or not any(pod.loading for pod in new))
    return all(_replaced(move, component, scene) for component in _components(move, scene))


def _replaced(move: Move, component: str, scene: Scene) -> bool:
    """Pods for which there is no node are not waited for, since the old revision may have had those too."""
    if not _changes(move, component):
        return True
    new = scene.new(component, move.target)
    proven = any(pod.ready for pod in new) or not scene.replicas[component]
    return proven and not any(pod.loading for pod in new) and not scene.old(component, move.target)


def _make_room(move: Move, scene: Scene, decode_has_gpus: bool) -> Move:
    obstacle = _obstacle(move, "decode", scene)
    if (
        move.stage not in ("decode", "rest")
        or move.keep_decode is not None
        or not (obstacle and any(words in obstacle.message for words in _CROWDED))
        or _idle_seconds(move, "decode", scene) < _ROOM_SECONDS
    ):
        return move
    ready = scene.ready("decode")
    # A prefill pod that waits for a node would take the room that a decode worker leaves.
    in_the_way = ready <= 1 or any(pod.unplaced for pod in scene.of("prefill"))
    if scene.replicas["prefill"] and in_the_way and not move.lending:
        return _with(move, lending=True, since=scene.now)
    if ready > 1 or decode_has_gpus:
        return _with(move, keep_decode=max(ready - 1, 0), since=scene.now)
    return move


def _fault(move: Move, scene: Scene) -> Cause | None:
    for component in ("decode", "prefill", "redis", "gateway"):
        if _changes(move, component):
            for pod in scene.new(component, move.target):
                if pod.fault:
                    return pod.fault
    components = _components(move, scene)
    for component in components:
        outage = move.keep_decode == 0 and move.stage == "rest"
        limit = _UNPLACED_OUTAGE_SECONDS if outage else _UNPLACED_SECONDS
        if (obstacle := _obstacle(move, component, scene)) and _idle_seconds(move, component, scene) >= limit:
            return obstacle
    if not _done(move, scene) and all(_idle_seconds(move, each, scene) >= _STALL_SECONDS for each in components):
        return Cause("Stalled", f"the new {components[0]} pods were not ready after {_STALL_SECONDS // 60} minutes")
    return None


def _obstacle(move: Move, component: str, scene: Scene) -> Cause | None:
    """Why a component's new pods cannot start, if no change that is under way will help."""
    if not _changes(move, component) or _replaced(move, component, scene):
        return None
    new = scene.new(component, move.target)
    starting = any(pod.loading or (pod.ready_seconds or 0) < 2 * _DNS_SECONDS for pod in new if not pod.unplaced)
    if starting or move.in_flux:
        return None
    if unplaced := next((pod.unplaced for pod in new if pod.unplaced), None):
        return Cause("Unschedulable", f"{component}: {unplaced}")
    if refusal := scene.refusals.get(component):
        return Cause("PodsRefused", f"{component}: {refusal}")
    return None


def _back(move: Move, scene: Scene) -> Move | None:
    if move.stage == "prefill":
        return None
    # The old pair is still whole until the gateways change. With no decode worker, there is no order to keep.
    stage = "rest" if move.stage == "decode" or not scene.ready("decode") else "decode"
    return _with(move, source=move.target, target=move.source, stage=stage, since=scene.now, returning=True)


def _idle_seconds(move: Move, component: str, scene: Scene) -> float:
    return scene.seconds_since(max([move.since, *(pod.created for pod in scene.new(component, move.target))]))


def _components(move: Move, scene: Scene) -> list[str]:
    if move.stage != "rest":
        return [move.stage]
    return [component for component in ("decode", "gateway", "redis") if component in scene.replicas]


def _changes(move: Move, component: str) -> bool:
    before, after = move.source.templates.get(component), move.target.templates.get(component)
    return bool(before and after and stamp(before) != stamp(after))


def _strategy(surge: int | str, unavailable: int) -> Manifest:
    return {"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}}


def _with(value: _T, **changes: Any) -> _T:
    return value.model_copy(update=changes)
