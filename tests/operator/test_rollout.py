import random

import pytest

from kvferry_operator import credentials
from kvferry_operator.render import render
from kvferry_operator.rollout.hub import Answer
from kvferry_operator.rollout.record import NUDGE
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.status import Cause
from tests.operator.rollout_world import TICK, World

SPARE, TIGHT, SINGLE = (8, 1, 1), (2, 1, 1), (1, 0, 1)  # GPUs, prefill workers, decode workers
AWAY = Answer(cause=Cause("HubUnreachable", "no route"))


def commits(world):
    return {pod.env.get("KVFERRY_REVISION") for pod in world.pods if pod.component != "redis"}


def counts(world):
    return len(world.running("prefill")), len(world.running("decode"))


@pytest.mark.parametrize("size", [SPARE, TIGHT, (5, 2, 3), (2, 0, 2), (3, 2, 1), (5, 2, 2), (4, 1, 5)])
@pytest.mark.parametrize("change", [{"image": "v2"}, {"model": {"name": "org/two"}}])
def test_every_gateway_has_a_worker_at_every_step(size, change):
    world = World(*size).start()
    before, workers = set(world.pods), sum(counts(world))
    world.edit(**change)
    assert world.settle().phase == "Complete"
    assert (world.queued_seconds, world.dropped) == (0, 0)
    assert {pod.component for pod in before & set(world.pods)} <= {"redis"}
    assert sum(counts(world)) == workers
    assert world.events == ["RolloutProgressing", "RolloutComplete"]


def test_with_no_spare_gpu_prefill_goes_first_and_then_lends_its_gpu():
    world = World(*TIGHT).start()
    world.edit(image="v2")
    seen = []
    for _ in range(60):
        world.tick()
        state = [[pod.image for pod in world.running(role)] for role in ("prefill", "decode")]
        seen += [state] * (seen[-1:] != [state])
    assert seen == [[[], ["v1"]], [["v2"], ["v1"]], [[], ["v1"]], [[], ["v1", "v2"]], [[], ["v2"]], [["v2"], ["v2"]]]


@pytest.mark.parametrize("prefill", [0, 1])
def test_on_a_single_gpu_requests_queue_and_none_is_dropped(prefill):
    world = World(*SINGLE).start()
    world.edit(prefill={"replicas": prefill, "gpus": 1})
    world.settle()
    world.edit(model={"name": "org/two"})
    assert world.settle().phase == "Complete"
    assert [pod.kind for pod in world.running("decode")] == [("v1", "org/two")]
    assert 0 < world.queued_seconds < 300
    assert not world.dropped


def test_a_setting_replaces_only_the_pods_that_have_it():
    world = World().start()
    world.edit(decode={"replicas": 1, "gpus": 1, "engine": {"maxModelLen": 512}})
    world.settle()
    assert (world.made, world.queued_seconds) == ({"decode": 1}, 0)


def test_replicas_that_others_own_are_never_written():
    world = World(*TIGHT)
    world.edit(prefill={"gpus": 1}, decode={"gpus": 1})
    world.start().edit(image="v2")
    for _ in range(50):
        world.tick()
        workers = [child for child in world.plan.children if child["metadata"]["name"].endswith(("prefill", "decode"))]
        assert not any("replicas" in child["spec"] for child in workers)
        assert world.plan.busy == (world.plan.status.phase == "Progressing")
    assert world.images() == {"v2"}


@pytest.mark.parametrize(
    ("size", "image", "reason"),
    [
        (SPARE, "absent", "ImageUnavailable"),
        (TIGHT, "crashes", "Crashing"),
        (TIGHT, "crashes-decode", "Crashing"),
        (TIGHT, "crashes-gateway", "Crashing"),
        (TIGHT, "crashes-redis", "Crashing"),
        ((3, 0, 3), "crashes-decode", "Crashing"),
        ((3, 0, 3), "crashes-gateway", "Crashing"),
        (SPARE, "huge-prefill", "Unschedulable"),
        (SPARE, "hangs-decode", "Stalled"),
        (SINGLE, "absent", "ImageUnavailable"),
    ],
)
def test_a_broken_revision_is_given_up_once_while_the_old_one_serves(size, image, reason):
    world = World(*size).start()
    world.edit(image=image)
    assert world.settle().phase == "Failed"
    assert world.plan.cause.reason == reason
    assert image == "crashes-redis" or not world.made["redis"]
    assert (world.images(), counts(world), world.queued_seconds) == ({"v1"}, size[1:], 0)
    world.made.clear()
    world.edit(gateway={"replicas": 3})
    assert (world.settle().phase, world.made) == ("Failed", {"gateway": 1})


@pytest.mark.parametrize("image", ["crashes-decode", "huge-decode"])
def test_a_single_gpu_returns_to_the_old_revision(image):
    world = World(*SINGLE).start()
    world.edit(image=image)
    assert world.settle().phase == "Failed"
    assert (world.images(), counts(world)) == ({"v1"}, (0, 1))


def test_a_failure_is_explained_and_ends_with_a_fix_or_a_revert():
    world = World(image="v1").start()
    for image in ("v1", "v2"):
        world.edit(image="crashes")
        assert "no such kernel" in world.settle().message
        world.edit(image=image)
        assert (world.settle().phase, world.plan.cause, world.images()) == ("Complete", None, {image})


def test_a_service_that_never_worked_takes_a_fix_at_once():
    world = World(image="crashes")
    world.settle()
    world.edit(image="v2")
    world.tick()
    assert world.plan.status.phase == "Complete"
    world.settle()
    assert (world.images(), counts(world)) == ({"v2"}, (1, 1))


@pytest.mark.parametrize("size", [TIGHT, SINGLE, (4, 1, 3)])
@pytest.mark.parametrize("ticks", [1, 5, 9, 13, 21, 29])
def test_a_second_edit_at_any_moment_drops_nothing_though_the_operator_keeps_dying(size, ticks):
    world = World(*size).start()
    chance = random.Random(ticks)
    world.killed_after = lambda: chance.randrange(5, 18) if chance.random() < 0.25 else None
    world.edit(image="v2")
    world.run(ticks * TICK)
    world.edit(image=(last := chance.choice(["v1", "v3"])))
    assert world.settle().phase == "Complete"
    assert (world.images(), counts(world), world.dropped) == ({last}, size[1:], 0)
    assert size == SINGLE or not world.queued_seconds


def test_a_branch_that_moves_reaches_no_pod_until_it_is_asked_for():
    world = World().start()
    world.answer = Answer("b" * 40)
    world.edit(decode={"replicas": 3, "gpus": 1}, image="v2")
    assert (world.settle().model_commit, commits(world)) == ("a" * 40, {"a" * 40})
    world.resource["metadata"]["annotations"] = {NUDGE: "1"}
    assert (world.settle().model_commit, commits(world)) == ("b" * 40, {"b" * 40})


@pytest.mark.parametrize("answer", [Answer(), AWAY, Answer(cause=Cause("ModelNotFound", "no such model"))])
def test_a_new_model_waits_for_the_hub_while_the_old_one_serves(answer):
    world = World().start()
    world.answer = answer
    world.edit(model={"name": "org/two"})
    assert (world.settle().phase, world.made) == ("Waiting", {})
    assert world.plan.again_seconds
    world.answer = Answer("b" * 40)
    assert world.settle().model_commit == "b" * 40


@pytest.mark.parametrize(("seconds", "commit"), [(TICK, "b" * 40), (300, None)])
def test_a_service_starts_without_the_hub_and_is_pinned_unless_a_worker_has_loaded(seconds, commit):
    world = World()
    world.answer = AWAY
    world.run(seconds)
    assert "other weights" in world.plan.status.message
    world.answer = Answer("b" * 40)
    assert (world.settle().model_commit, commits(world)) == (commit, {commit})


def test_a_new_operator_restarts_nothing_until_the_spec_touches_a_pod():
    world = World().start()
    world.settings = OperatorSettings(image="v2", hub_endpoint="http://127.0.0.1:1")
    world.edit(ingress={"host": "llm.example.com"}, decode={"replicas": 2, "gpus": 1})
    world.settle()
    assert (world.made, world.images()) == ({"decode": 1}, {"v1"})
    world.edit(logLevel="debug")
    world.settle()
    assert (world.images(), world.queued_seconds) == ({"v2"}, 0)


def test_a_new_fleet_secret_replaces_the_workers():
    world = World().start()
    world.credentials = credentials.complete({**world.credentials, credentials.FLEET_SECRET: ""})
    world.settle()
    assert world.made.keys() >= {"gateway", "prefill", "decode"}


def unrecorded():
    """A service as an operator that kept no record left it, with templates that today's would not render."""
    world = World()
    for child in render(world.fleet()):
        if child["kind"] == "Deployment":
            child["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 299
        world.children[child["kind"], child["metadata"]["name"]] = child
    world.resource["status"] = {"observedGeneration": 1}
    world.killed_after = lambda: 0
    world.start()
    world.killed_after = lambda: None
    world.settings = OperatorSettings(image="v2")
    return world


def test_deployments_with_no_record_are_kept_as_they_are_and_can_be_returned_to():
    world = unrecorded()
    assert (world.settle().phase, world.made) == ("Complete", {})
    world.edit(image="crashes-gateway")
    assert (world.settle().phase, world.images(), world.queued_seconds) == ("Failed", {"v1"}, 0)


def test_gateways_with_no_record_are_replaced_when_decode_goes_to_zero():
    world = unrecorded()
    world.settle()
    scale_decode(world, 0)
    assert (world.settle().phase, world.images()) == ("Complete", {"v2"})


def test_an_edit_made_while_the_operator_was_being_upgraded_is_rolled_out():
    world = unrecorded()
    world.edit(logLevel="debug")
    assert (world.settle().model_commit, world.images(), world.queued_seconds) == ("a" * 40, {"v2"}, 0)


def test_a_deleted_record_restarts_nothing():
    world = World().start()
    world.answer = Answer("b" * 40)
    world.children = {key: child for key, child in world.children.items() if key[0] != "ControllerRevision"}
    assert (world.settle().model_commit, world.made) == ("a" * 40, {})


def test_a_spec_that_the_old_operator_refused_is_rolled_out():
    world = unrecorded()
    world.resource["status"]["conditions"] = [{"reason": "InvalidSpec"}]
    world.settle()
    assert world.images() == {"v2"}


def scale_decode(world, replicas):
    world.edit(decode={"replicas": replicas, "gpus": 1})


@pytest.mark.parametrize("images", [["crashes-decode"], ["absent-decode"], ["v2", "crashes-decode"]])
def test_a_broken_revision_that_came_at_zero_is_undone_when_the_service_wakes(images):
    world = World(*SINGLE).start()
    scale_decode(world, 0)
    for image in images:
        world.edit(image=image)
        assert world.settle().phase == "Complete"
    scale_decode(world, 1)
    world.run(300)
    assert world.settle().phase == "Failed"
    assert (world.images(), counts(world)) == ({"v1"}, (0, 1))


def test_a_revision_that_came_at_zero_is_the_last_good_one_once_a_worker_has_run_it():
    world = World(*SINGLE).start()
    for image, phase in (("v2", "Complete"), ("crashes-decode", "Failed")):
        scale_decode(world, 0)
        world.edit(image=image)
        world.settle()
        scale_decode(world, 1)
        world.run(300)
        assert (world.settle().phase, world.images()) == (phase, {"v2"})
