import copy
import json

import pytest

from kvferry_operator.overlay import merge
from tests.operator.kube import TOOLS, need, run
from tests.operator.test_render import children, pod

POD = pod(children(decode={"gpus": 1}), "decode")


def merged(spec):
    before = copy.deepcopy(POD)
    result = merge(POD, {"spec": spec})["spec"]
    assert before == POD
    return result


def unordered(value):
    if isinstance(value, dict):
        return {key: unordered(each) for key, each in value.items()}
    return sorted((json.dumps(unordered(each), sort_keys=True)) for each in value) if isinstance(value, list) else value


def test_an_overlay_merges_as_kubectl_patch_does():
    need("kubectl")
    decode = {
        "name": "decode",
        "args": ["decode", "--enforce-eager"],
        "env": [
            {"name": "KVFERRY_LOG_LEVEL", "value": "debug"},
            {"name": "UCX_TLS", "value": "rc"},
            {"name": "KVFERRY_DEVICE", "$patch": "delete"},
        ],
        "ports": [{"containerPort": 9000}],
        "volumeMounts": [{"name": "extra", "mountPath": "/tmp"}, {"name": "extra", "mountPath": "/extra"}],
        "resources": {"limits": {"memory": "8Gi"}, "requests": None},
        "readinessProbe": {"periodSeconds": 9},
    }
    spec = {
        "containers": [{"name": "sidecar", "image": "proxy"}, decode],
        "volumes": [{"name": "shm", "emptyDir": {"sizeLimit": "1Gi"}}, {"name": "extra", "emptyDir": {}}],
        "securityContext": {"$patch": "replace", "runAsUser": 5},
        "terminationGracePeriodSeconds": None,
        "nodeSelector": {"pool": "a"},
    }
    command = ["patch", "--local", "-f-", "-ojson", "-p", json.dumps({"spec": spec})]
    patched = run(TOOLS / "kubectl", *command, stdin=json.dumps(POD | {"apiVersion": "v1", "kind": "Pod"}), env={})
    assert unordered(merged(spec)) == unordered(json.loads(patched)["spec"])
    assert [container["name"] for container in merged(spec)["containers"]] == ["decode", "sidecar"]


def test_of_fields_that_exclude_each_other_the_overlays_wins():
    variable = {"name": "KVFERRY_FLEET_SECRET", "value": "mine"}
    volume = {"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}}
    decode = {"name": "decode", "env": [variable], "readinessProbe": {"exec": {"command": ["true"]}}}
    spec = merged({"containers": [decode], "volumes": [volume]})
    assert variable in spec["containers"][0]["env"] and volume in spec["volumes"]
    assert spec["containers"][0]["readinessProbe"].keys() == {"exec", "periodSeconds", "timeoutSeconds"}


def test_a_toleration_does_not_cost_a_worker_the_one_for_its_gpu():
    spot = {"key": "spot", "operator": "Exists"}
    assert merged({"tolerations": [spot]})["tolerations"] == [*POD["spec"]["tolerations"], spot]


def test_a_list_can_be_replaced_whole():
    volume = {"name": "only", "emptyDir": {}}
    assert merged({"volumes": [volume, {"$patch": "replace"}]})["volumes"] == [volume]


@pytest.mark.parametrize("containers", ["decode", ["decode"], {"name": "decode"}, [{"image": "x"}], [{"name": []}]])
def test_nonsense_is_passed_on_for_the_api_server_to_refuse(containers):
    result = merged({"containers": containers})["containers"]
    assert containers in (result, isinstance(result, list) and result[1:])
