from datetime import UTC, datetime, timedelta

import pytest

from kvferry_operator.events import Event, news
from kvferry_operator.owner import COMPONENT
from kvferry_operator.status import Cause, describe

NOW = datetime(2030, 1, 1, tzinfo=UTC)
RESOURCE = {"metadata": {"generation": 3}}


def deployments(**changes):
    """Four Deployments that are rolled out, but for the given changes to their status."""
    rolled_out = {"observedGeneration": 2, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2}
    return [
        {
            "metadata": {"generation": 2},
            "spec": {"replicas": 2, "selector": {"matchLabels": {COMPONENT: component}}},
            "status": rolled_out | changes.get(component, {}),
        }
        for component in ("gateway", "prefill", "decode", "redis")
    ]


def pod(component="decode", phase="Running", conditions=(), **container):
    return {
        "metadata": {"name": "p", "creationTimestamp": "2030", "labels": {COMPONENT: component}},
        "status": {
            "phase": phase,
            "conditions": list(conditions),
            "containerStatuses": [{"ready": False, "image": "i", "state": {}, **container}],
        },
    }


def reasons(status):
    return [condition.reason for condition in status.conditions]


def crashed(**ended):
    return {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": ended}}


def test_a_rolled_out_service_is_ready_at_its_generation():
    status = describe(RESOURCE, deployments(), [], NOW)
    assert [(c.type, c.status, c.observed_generation) for c in status.conditions] == [
        ("Ready", "True", 3),
        ("Available", "True", 3),
    ]
    assert (status.observed_generation, status.decode.ready_replicas) == (3, 2)


@pytest.mark.parametrize("change", [{"observedGeneration": 1}, {"updatedReplicas": 1}, {"replicas": 3}])
def test_ready_pods_of_an_older_spec_make_a_service_available_but_not_ready(change):
    assert reasons(describe(RESOURCE, deployments(decode=change), [], NOW)) == ["Updating", "Available"]


@pytest.mark.parametrize(
    ("component", "available"),
    [("redis", "Available"), ("prefill", "Available"), ("decode", "NoReadyPods"), ("gateway", "NoReadyPods")],
)
def test_only_gateways_and_decode_workers_are_needed_for_an_answer(component, available):
    status = describe(RESOURCE, deployments(**{component: {"readyReplicas": 0}}), [], NOW)
    assert reasons(status) == ["Starting", available]
    assert status.conditions[0].message == f"0 of 2 {component} pods are ready"


@pytest.mark.parametrize(
    ("broken", "reason", "message"),
    [
        (pod(conditions=[{"reason": "Unschedulable", "message": "no GPU"}]), "Unschedulable", "no GPU"),
        (pod(state={"waiting": {"reason": "ErrImagePull", "message": "not found"}}), "ImageUnavailable", "not found"),
        (
            pod(state={"waiting": {"reason": "CreateContainerConfigError", "message": "no hub"}}),
            "CannotStart",
            "no hub",
        ),
        (
            pod(**crashed(message="Error: No such option: --api-key-file (Possible options: --api-key)\n")),
            "ImageTooOld",
            "raise or remove spec.image",
        ),
        (pod(**crashed(reason="OOMKilled")), "OutOfMemory", "raise its resources.limits.memory"),
        (pod(**crashed(message="loading\nno such model\n", exitCode=1)), "Crashing", "pod p: no such model"),
        (pod(**crashed(exitCode=132)), "Crashing", "exited with status 132"),
        (pod(phase="Failed", **crashed(exitCode=1)), "Starting", "1 of 2 decode pods are ready"),
        (pod(ready=True, **crashed(exitCode=1)), "Starting", "1 of 2 decode pods are ready"),
    ],
)
def test_the_status_names_what_keeps_a_pod_from_running(broken, reason, message):
    ready = describe(RESOURCE, deployments(decode={"readyReplicas": 1}), [broken], NOW).conditions[0]
    assert (ready.status, ready.reason) == ("False", reason)
    assert ready.message.endswith(message)


def test_a_fault_in_one_component_is_named_before_a_wait_in_another():
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}
    waiting = deployments(decode={"readyReplicas": 0}, gateway={"readyReplicas": 0, "conditions": [failure]})
    ready = describe(RESOURCE, waiting, [], NOW).conditions[0]
    assert (ready.reason, ready.message) == ("PodsRefused", "gateway: exceeded quota")


def test_a_refused_spec_is_not_ready_while_what_ran_before_stays_available():
    refusal = Cause("InvalidSpec", "x" * 5000)
    status = describe(RESOURCE, deployments(), [], NOW, refusal)
    assert reasons(status) == ["InvalidSpec", "Available"]
    assert len(status.conditions[0].message) == 1024
    assert reasons(describe(RESOURCE, [], [], NOW, refusal)) == ["InvalidSpec", "NoReadyPods"]


def test_a_transition_time_moves_only_when_its_condition_flips():
    first = describe(RESOURCE, deployments(), [], NOW)
    stored, later = RESOURCE | {"status": first.model_dump(by_alias=True)}, NOW + timedelta(hours=1)
    assert describe(stored, deployments(), [], later) == first
    flipped = describe(stored, deployments(redis={"readyReplicas": 0}), [], later)
    assert [c.last_transition_time for c in flipped.conditions] == ["2030-01-01T01:00:00Z", "2030-01-01T00:00:00Z"]


@pytest.mark.parametrize(("wakes", "available"), [(True, "True"), (False, "False")])
def test_a_service_at_zero_is_ready_and_is_available_if_a_request_wakes_it(wakes, available):
    asleep = deployments(decode={"replicas": 0, "updatedReplicas": 0, "readyReplicas": 0})
    asleep[2]["spec"]["replicas"] = 0
    ready, answering = describe(RESOURCE, asleep, [], NOW, wakes=wakes).conditions
    assert (ready.status, ready.reason, answering.status) == ("True", "ScaledToZero", available)


def test_a_service_with_an_outside_redis_is_ready_without_its_deployment():
    assert reasons(describe(RESOURCE, deployments()[:3], [], NOW)) == ["Ready", "Available"]


def test_an_event_tells_of_each_change_in_status_once():
    def status(reason, message="", **more):
        return {"conditions": [{"type": "Ready", "reason": reason, "message": message}], **more}

    assert list(news({}, status("OutOfMemory", "m"))) == [Event("OutOfMemory", "m", warning=True)]
    assert not list(news(status("Starting", "1 of 3"), status("Starting", "2 of 3")))
    found = status("Ready", autoscaling={"lastDecision": "up"}, transfer={"warning": "slow"})
    assert list(news(status("Ready"), found)) == [Event("Scaled", "up"), Event("SlowTransfer", "slow", warning=True)]
    assert not list(news(found, found))
