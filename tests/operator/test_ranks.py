"""Workers of several devices: their pods, their rollouts and their scaling."""

import pytest

from kvferry_operator.autoscaling.reading import Worker, load_between
from tests.operator.rollout_world import World
from tests.operator.test_autoscaling import reading
from tests.operator.test_render import children, container, environment, mounted, pod, selects


def sized(ranks, **role):
    return {"engine": {"tensorParallelSize": ranks}, **role}


def gpus(made, role):
    return container(made, role)["resources"].get("limits", {}).get("nvidia.com/gpu", 0)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (sized(8), (8, 8)),
        (sized(8, decode=sized(1)), (8, 1)),
        ({"prefill": sized(2), "decode": {"gpus": 1}}, (2, 1)),
        ({"prefill": sized(2)}, (2, 0)),
        (sized(2, prefill={"gpus": 0}), (0, 2)),
        ({"engine": {"tensorParallelSize": 2, "device": "cpu"}}, (0, 0)),
    ],
)
def test_a_worker_gets_a_gpu_for_each_rank_unless_it_runs_on_cpus(spec, expected):
    made = children(**spec)
    for role, count in zip(("prefill", "decode"), expected, strict=True):
        assert gpus(made, role) == count
        surge = made[f"Deployment/smol-{role}"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"]
        on_gpu = environment(made, role).get("KVFERRY_DEVICE") == "cuda"
        assert on_gpu == ("tolerations" in pod(made, role)["spec"]) == (surge == 0) == bool(count)


def test_memory_and_shared_memory_grow_with_the_ranks():
    made = children(decode=sized(4))
    assert container(made, "decode")["resources"]["requests"] == {"cpu": "1000m", "memory": "4Gi"}
    assert mounted(made, "decode", "/dev/shm") == {"emptyDir": {"medium": "Memory", "sizeLimit": "4Gi"}}
    assert pod(made, "prefill") == pod(children(), "prefill")


def test_gateways_may_reach_every_data_parallel_rank_and_a_role_may_opt_out():
    shared = {"tensorParallelSize": 3, "enableDpAttention": True}
    made = children(engine=shared, prefill={"engine": {"enableDpAttention": False}})
    first, *later = (port["containerPort"] for port in container(made, "decode")["ports"])
    assert later == [first + 1, first + 2]
    assert len(container(made, "prefill")["ports"]) == 1
    flags = [environment(made, role)["KVFERRY_ENABLE_DP_ATTENTION"] for role in ("prefill", "decode")]
    assert flags == ["false", "true"]
    (rule,) = made["NetworkPolicy/smol-internal"]["spec"]["ingress"]
    assert "ports" not in rule and selects(rule["from"][0]["podSelector"], pod(made, "gateway")["metadata"]["labels"])


def test_the_ranks_of_a_pod_are_the_same_load_as_one_worker_that_does_all_their_work():
    def load(ranks):
        def workers(tokens):
            share = 6 // ranks
            prefill = {"prompt_tokens_per_second": 100 * share, "prompt_tokens_computed": tokens * share}
            decode = {"running": share, "seats": 4 * share, "kv_cache_usage": 0.5}
            for name in range(3 * ranks):
                yield Worker(f"p{name}", "prefill", ranks, queued_tokens=50 * share, **prefill)
                yield Worker(f"d{name}", "decode", ranks, **decode)

        return load_between(reading(0, *workers(0)), reading(2, *workers(100)))

    assert load(6) == pytest.approx(load(1))
    assert (load(6).prefills, load(6).decodes) == (3, 3)


@pytest.mark.parametrize(
    ("total", "before", "after", "queues"),
    [  # (replicas, ranks) of prefill and of decode
        (8, [(1, 1), (1, 1)], [(1, 4), (1, 4)], False),
        (6, [(1, 2), (1, 4)], [(1, 4), (1, 2)], False),
        (6, [(1, 4), (1, 2)], [(1, 2), (1, 4)], False),
        (8, [(0, 1), (4, 2)], [(0, 1), (2, 4)], False),
        (8, [(0, 1), (2, 4)], [(0, 1), (4, 2)], False),
        (9, [(1, 1), (1, 4)], [(1, 1), (1, 8)], True),
    ],
)
def test_a_rollout_to_other_sizes_needs_no_more_gpus_than_they_do(total, before, after, queues):
    def roles(sizes):
        return {role: sized(ranks, replicas=n) for role, (n, ranks) in zip(("prefill", "decode"), sizes, strict=True)}

    world = World(total)
    world.edit(**roles(before))
    world.start().edit(**roles(after))
    assert world.settle().phase == "Complete"
    assert (bool(world.queued_seconds), world.dropped) == (queues, 0)
    for role, (replicas, ranks) in zip(("prefill", "decode"), after, strict=True):
        assert [each.gpus for each in world.running(role)] == [ranks] * replicas
