"""A simulated Deployment controller, scheduler and kubelet, around an operator that remembers nothing between passes.

A gateway can use only workers of its own image and model. One that has none queues requests, and the world fails if it
exits with some, or holds them for longer than a gateway would. An image's name says how it misbehaves.
"""

import itertools
import json
import math
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from kvferry_operator import credentials
from kvferry_operator.owner import COMPONENT, Owner
from kvferry_operator.pods import Fleet
from kvferry_operator.rollout.hub import Answer
from kvferry_operator.rollout.plan import decide
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.spec import Spec

OWNER = Owner("team", "smol", "uid-1")
TICK, LOAD, DRAIN, DNS, GRACE, WAKE_TIMEOUT = 15, 60, 30, 30, 300, 600


def moment(seconds):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


@dataclass(eq=False)
class Pod:
    name: str
    component: str
    key: str
    template: dict
    created: int
    placed: int | None = None
    ready: int | None = None
    deleted: int | None = None
    queuing: int | None = None

    def __post_init__(self):
        container = self.template["spec"]["containers"][0]
        self.env = {variable["name"]: variable.get("value") for variable in container["env"]}
        self.image = container["image"]
        self.gpus = container["resources"].get("limits", {}).get("nvidia.com/gpu", 0)
        self.gated = "schedulingGates" in self.template["spec"]
        self.kind = self.image, self.env.get("KVFERRY_MODEL")

    def does(self, what):
        return self.image in (what, f"{what}-{self.component}")


class World:
    def __init__(self, gpus=8, prefill=1, decode=1, **spec):
        roles = {"prefill": {"replicas": prefill, "gpus": 1}, "decode": {"replicas": decode, "gpus": 1}}
        self.resource = {"metadata": {"generation": 1}, "spec": {"model": {"name": "org/one"}, **roles, **spec}}
        self.settings = OperatorSettings(image="v1")
        self.credentials = credentials.complete({})
        self.answer = Answer("a" * 40)
        self.gpus, self.now, self.children, self.pods, self.events = gpus, 0, {}, [], []
        self.made, self.queued_seconds, self.dropped = Counter(), 0, 0
        self.killed_after = lambda: None  # how many children the next pass gets to apply
        self._min_ready, self._numbers, self._serving = {}, itertools.count(), False

    def start(self):
        self.settle()
        self._serving = True
        self.made.clear()
        return self

    def edit(self, **spec):
        self.resource["spec"] = self.resource["spec"] | spec
        self.resource["metadata"]["generation"] += 1

    def fleet(self):
        return Fleet(OWNER, Spec.model_validate(self.resource["spec"]), self.credentials, self.settings)

    def run(self, seconds):
        for _ in range(seconds // TICK):
            self.tick()

    def settle(self):
        quiet = 0
        for _ in range(400):
            before = self._state()
            self.tick()
            quiet = quiet + 1 if self._state() == before and not self.plan.status.target_revision else 0
            if quiet * TICK > LOAD:
                return self.plan.status
        raise AssertionError(f"it never settles: {self.plan.status}")

    def running(self, component):
        return [pod for pod in self.pods if pod.component == component and pod.ready and not pod.deleted]

    def images(self):
        return {pod.image for pod in self.pods}

    def tick(self):
        self.now += TICK
        self._operate()
        for (kind, _), child in self.children.items():
            if kind == "Deployment":
                for _ in range(2):
                    self._control(child["spec"])
        self._run_pods()
        if self._serving:
            self._serve()

    def _state(self):
        return [(pod.name, pod.placed, pod.ready, pod.deleted) for pod in self.pods]

    def _operate(self):
        pods = list(map(self._manifest, self.pods))
        self.plan = decide(self.resource, self.fleet(), self.children, pods, moment(self.now), lambda: self.answer)
        wanted = {(child["kind"], child["metadata"]["name"]): child for child in self.plan.children}
        limit = self.killed_after()
        for key, child in itertools.islice(wanted.items(), limit):
            if key[0] == "ControllerRevision":
                assert self.children.get(key, child) == child, "the API server refuses to change one"
            elif key[0] == "Deployment" and "replicas" not in child["spec"]:
                replicas = self.children[key]["spec"]["replicas"] if key in self.children else 1
                child = child | {"spec": child["spec"] | {"replicas": replicas}}
            self.children[key] = child
        if limit is None:
            self.children = {key: self.children[key] for key in wanted}
            self.events += [event.reason for event in self.plan.events]
            self.resource["status"] = {
                "observedGeneration": self.resource["metadata"]["generation"],
                "rollout": self.plan.status.model_dump(by_alias=True, exclude_none=True),
            }

    def _control(self, spec):
        """One round of a rolling update. Each ReplicaSet keeps the minReadySeconds that it had while it was new."""
        component, replicas = spec["selector"]["matchLabels"][COMPONENT], spec["replicas"]
        key = json.dumps(spec["template"], sort_keys=True)
        self._min_ready[key] = spec.get("minReadySeconds", 0)
        assert spec["progressDeadlineSeconds"] > self._min_ready[key]
        surge, unavailable = (spec["strategy"]["rollingUpdate"][name] for name in ("maxSurge", "maxUnavailable"))
        surge = math.ceil(replicas * int(surge[:-1]) / 100) if isinstance(surge, str) else surge

        def available(pod):
            return pod.ready is not None and self.now - pod.ready >= self._min_ready[pod.key]

        pods = [pod for pod in self.pods if pod.component == component and not pod.deleted]
        pods.sort(key=lambda pod: (available(pod), pod.placed is not None, pod.ready is not None))
        new, old = [pod for pod in pods if pod.key == key], [pod for pod in pods if pod.key != key]
        if (more := min(replicas + surge - len(pods), replicas - len(new))) > 0:
            self.made[component] += more
            for _ in range(more):
                self.pods.append(Pod(f"{component}-{next(self._numbers)}", component, key, spec["template"], self.now))
            return
        doomed = new[: max(len(new) - replicas, 0)]
        least = replicas - min(unavailable, replicas)
        if not doomed and (most := len(pods) - least - sum(not available(pod) for pod in new)) > 0:
            doomed = [pod for pod in old if not available(pod)][:most]
            doomed += [pod for pod in old if available(pod)][: max(sum(map(available, pods)) - least, 0)]
        for pod in doomed:
            pod.deleted = self.now

    def _run_pods(self):
        for pod in list(self.pods):
            if pod.deleted and (not pod.ready or self.now - pod.deleted >= (GRACE if pod.queuing else DRAIN)):
                self.dropped += bool(pod.queuing)
                self.pods.remove(pod)
        for pod in self.pods:
            free = self.gpus - sum(each.gpus for each in self.pods if each.placed)
            if not pod.placed and not pod.gated and pod.gpus <= free and not pod.does("huge"):
                pod.placed = self.now
            broken = any(map(pod.does, ("crashes", "absent", "hangs")))
            if pod.placed and not pod.ready and not broken and self.now - pod.placed >= (LOAD if pod.gpus else TICK):
                pod.ready = self.now

    def _serve(self):
        assert self.running("gateway"), "the Service has no endpoint"
        kinds = {pod.kind for pod in self.running("decode") if self.now - pod.ready >= DNS}
        for pod in self.pods:
            if pod.component == "gateway" and pod.ready:
                if pod.kind in kinds:
                    pod.queuing = None
                elif not pod.deleted:
                    pod.queuing = pod.queuing or self.now
                    self.dropped += self.now - pod.queuing > WAKE_TIMEOUT
        self.queued_seconds += TICK * any(pod.queuing for pod in self.pods)

    def _manifest(self, pod):
        metadata = pod.template["metadata"] | {"name": pod.name, "creationTimestamp": moment(pod.created).isoformat()}
        if pod.deleted:
            metadata["deletionTimestamp"] = moment(pod.deleted + GRACE).isoformat()
        status = {}
        if pod.ready:
            since = moment(pod.ready).isoformat()
            status["conditions"] = [{"type": "Ready", "status": "True", "lastTransitionTime": since}]
        elif not pod.placed:
            reason, message = "SchedulingGated" if pod.gated else "Unschedulable", "1 Insufficient nvidia.com/gpu"
            status["conditions"] = [{"type": "PodScheduled", "status": "False", "reason": reason, "message": message}]
        elif pod.does("crashes"):
            state = {"terminated": {"exitCode": 1, "message": "no such kernel"}}
            restarts = (self.now - pod.placed) // TICK
            status["containerStatuses"] = [
                {"name": pod.component, "ready": False, "state": state, "restartCount": restarts}
            ]
        elif pod.does("absent"):
            state = {"waiting": {"reason": "ImagePullBackOff"}}
            status["containerStatuses"] = [{"name": pod.component, "ready": False, "state": state, "image": pod.image}]
        return {"metadata": metadata, "spec": pod.template["spec"], "status": status}
