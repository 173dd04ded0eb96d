"""The operator's process through restarts and outages, with rights in one namespace only."""

import re
import subprocess
import time

from tests.operator.kube import CHILDREN, OPERATOR, eventually, operator, service
from tests.operator.relay import relay


def install(kube, **settings):
    kube.install_chart("--set", f"watchNamespace={kube.namespace}")
    return kube.operator_env(**settings)


def test_an_operator_killed_in_the_middle_of_its_passes_keeps_what_it_made_and_catches_up(kube):
    install(kube)
    names = [f"smol-{number}" for number in range(4)]
    kube.apply({"apiVersion": "v1", "kind": "List", "items": list(map(service, names))})

    def everything():
        return {(item["kind"], item["metadata"]["name"]): item for item in kube.get(CHILDREN)["items"]}

    with relay(kube, most_writes=35) as wire, operator(kube.operator_env(server=wire.url)):
        eventually(lambda: len(wire.writes) > 35)
    before = everything()
    kube.patch("kvf/smol-0", {"spec": {"prefill": {"replicas": 0}}})
    with operator(kube.operator_env()):
        for name in names:
            kube.await_reason("Unschedulable", name)
    after = everything()
    assert len(before) < len(after) and sum(kind == "Deployment" for kind, _ in after) == 4 * len(names) + 1
    assert after["Deployment", "smol-0-prefill"]["spec"]["replicas"] == 0
    for key in before.keys() - {("Deployment", "smol-0-prefill")}:
        if "smol-0" not in key[1] or key[0] == "Secret":
            assert [after[key].get(part) for part in ("spec", "data")] == [
                before[key].get(part) for part in ("spec", "data")
            ]
            assert after[key]["metadata"]["uid"] == before[key]["metadata"]["uid"]


def test_an_idle_operator_writes_nothing_and_a_repair_is_one_write(kube):
    kube.apply(service())
    install(kube)
    with relay(kube) as wire, operator(kube.operator_env(server=wire.url)):
        kube.await_reason("Unschedulable")

        def writes_for_a_repair():
            wire.writes.clear()
            kube("annotate", "--overwrite", "kvf/smol", "deployment/smol-decode", f"example.com/at={time.time()}")
            time.sleep(1)
            kube("delete", "service/smol-redis")
            eventually(lambda: kube.get("service/smol-redis"))
            return [path.partition("?")[0].rpartition(f"{kube.namespace}/")[2] for path in wire.writes]

        # The first try can overlap the status writes that follow the Deployments' own progress.
        eventually(lambda: writes_for_a_repair() == ["services/smol-redis"])
        assert writes_for_a_repair() == ["services/smol-redis"]


def test_an_operator_without_the_rights_it_needs_says_so_and_exits(kube):
    env = install(kube)
    del env["KVFERRY_NAMESPACE"]
    result = subprocess.run(OPERATOR, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert re.search("refused the operator.*inferenceservices.*cluster scope", result.stderr)
    assert "Traceback" not in result.stderr


def test_an_edit_made_while_every_connection_is_stalled_still_takes_effect(kube):
    kube.apply(service())
    with relay(kube) as wire, operator(install(kube, server=wire.url, KVFERRY_WATCH_TIMEOUT="1")):
        kube.await_reason("Unschedulable")
        wire.stall()
        kube.patch("kvf/smol", {"spec": {"decode": {"replicas": 2}}})
        eventually(lambda: kube.get("deployment/smol-decode")["spec"]["replicas"] == 2)


# Last, since the garbage collector takes half a minute to learn of a new kind of resource.
def test_a_service_is_deleted_with_its_children_while_the_operator_is_down(kube):
    kube.apply(service())
    with operator(install(kube)):
        kube.await_reason("Unschedulable")
    kube("delete", "kvf/smol", "--timeout=60s")
    eventually(lambda: not kube.children())
