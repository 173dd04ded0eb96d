"""One operator process, watching every namespace of a real API server."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from tests.operator import hub
from tests.operator.kube import CHECKOUT, eventually, operator, service


@pytest.fixture(scope="module", autouse=True)
def running(control_plane):
    with operator(control_plane.operator_env()) as process:
        yield
        process.terminate()
        assert process.wait(60) == 0


def mark_pods_ready(kube, **more):
    """Say of each pod what a kubelet would, since this cluster has none."""
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], **more}}
    for name in kube.children(kinds="pods"):
        kube("patch", name, "--subresource=status", "-p", json.dumps(ready))


def test_the_minimal_example_becomes_ready_and_stays_available_through_a_change(kube):
    kube.apply(yaml.safe_load((CHECKOUT / "examples/minimal.yaml").read_text()))
    assert "no nodes" in kube.await_reason("Unschedulable")["message"]
    assert {name for name in kube.children() if not name.startswith(("ControllerRevision", "PodDisruption"))} == {
        "Secret/smol-keys",
        "Service/smol",
        "Ingress/smol",
        "NetworkPolicy/smol-internal",
        "NetworkPolicy/smol-gateway",
        *(f"Service/smol-{component}" for component in ("prefill", "decode", "redis")),
        *(f"Deployment/smol-{component}" for component in ("gateway", "prefill", "decode", "redis")),
    }
    eventually(lambda: len(kube.children(kinds="pods")) == 6)
    mark_pods_ready(kube)
    kube.await_reason("Ready")
    row = kube("get", "kvf", "--no-headers").split()
    assert row[:6] == ["smol", "True", "Ready", "1", "2", "http://llm.example.com"]
    eventually(lambda: {("Warning", "Unschedulable"), ("Normal", "Ready")} <= set(kube.events()))
    metadata = kube.get("kvf/smol")["metadata"]
    assert "finalizers" not in metadata and not [name for name in metadata["annotations"] if "kopf" in name]

    kube.patch("kvf/smol", {"spec": {"engine": {"dtype": "float32"}}})
    kube.await_reason("Unschedulable")
    conditions = kube.get("kvf/smol")["status"]["conditions"]
    assert {c["type"]: c["status"] for c in conditions} == {"Ready": "False", "Available": "True"}


@pytest.mark.parametrize("example", ["gpu", "volume"])
def test_the_pods_of_an_example_are_admitted_at_the_restricted_level(kube, example):
    resource = yaml.safe_load((CHECKOUT / f"examples/{example}.yaml").read_text())
    kube("create", "secret", "generic", "hub", "--from-literal=token=t")
    kube.apply(resource)
    eventually(lambda: len(kube.children(resource["metadata"]["name"], "pods")) == 5)


def test_a_change_reaches_the_children_prunes_the_unwanted_and_keeps_the_secrets(kube):
    kube.apply(service(ingress={"host": "llm.example.com"}, engine={"maxModelLen": 512}))
    kube.await_reason("Unschedulable")
    before = kube.children()
    kube.apply(service(decode={"replicas": 3}, networkPolicy={"enabled": False}))
    kube.await_reason("Unschedulable")
    after = kube.children()
    pruned = {name for name in before.keys() - after.keys() if not name.startswith("ControllerRevision")}
    assert pruned == {"Ingress/smol", "NetworkPolicy/smol-internal", "NetworkPolicy/smol-gateway"}
    assert after["Secret/smol-keys"] == before["Secret/smol-keys"]
    decode = after["Deployment/smol-decode"]["spec"]
    assert decode["replicas"] == 3 and "KVFERRY_MAX_MODEL_LEN" not in str(decode)
    assert kube.get("kvf/smol")["status"]["url"] == f"http://smol.{kube.namespace}.svc:8000"


def test_edited_and_deleted_children_are_repaired_and_what_others_own_is_kept(kube):
    kube.apply(service())
    kube.await_reason("Unschedulable")
    before = kube.children()
    kube("scale", "deployment/smol-decode", "--replicas=3")
    kube("annotate", "deployment/smol-decode", "example.com/team=search")
    kube("set", "image", "deployment/smol-decode", "decode=other")
    kube("label", "networkpolicy/smol-internal", "app.kubernetes.io/managed-by-")
    kube("delete", "service/smol-decode")

    def repaired():
        now = kube.children()
        policy = now["NetworkPolicy/smol-internal"]["metadata"]["labels"]
        return (
            set(now) == set(before)
            and policy == before["NetworkPolicy/smol-internal"]["metadata"]["labels"]
            and now["Deployment/smol-decode"]["spec"]["template"]
            == before["Deployment/smol-decode"]["spec"]["template"]
        )

    eventually(repaired)
    decode = kube.get("deployment/smol-decode")
    assert (decode["spec"]["replicas"], decode["metadata"]["annotations"]["example.com/team"]) == (3, "search")


def test_a_users_own_api_key_is_kept_and_restarts_nothing(kube):
    kube.apply(service())
    kube.await_reason("Unschedulable")
    kube.patch("secret/smol-keys", {"stringData": {"api-key": "mine\n"}})
    kube("delete", "service/smol")
    eventually(lambda: kube.get("service/smol"))
    assert kube.get("secret/smol-keys")["data"]["api-key"] == "bWluZQo="
    assert {child["metadata"]["generation"] for child in kube.children(kinds="deployments").values()} == {1}


def test_an_outside_autoscaler_finds_the_decode_pods_and_is_not_undone(kube):
    kube.apply(service(prefill={"replicas": 0}, decode={"replicas": 1}))
    kube.await_reason("Unschedulable")
    kube("scale", "kvf/smol", "--replicas=3")
    path = f"/apis/serving.kvferry.dev/v1alpha1/namespaces/{kube.namespace}/inferenceservices/smol/scale"
    eventually(lambda: json.loads(kube("get", "--raw", path))["status"]["replicas"] == 3)
    selector = json.loads(kube("get", "--raw", path))["status"]["selector"]
    eventually(lambda: len(kube("get", "pods", "-oname", "-l", selector).split()) == 3)
    assert kube.get("kvf/smol")["spec"]["decode"]["replicas"] == 3


def test_turning_the_autoscaler_on_keeps_the_workers_that_there_are(kube):
    kube.apply(service(decode={"replicas": 3}))
    kube.await_reason("Unschedulable")
    kube.apply(service(decode={"maxReplicas": 8}))
    kube.await_reason("Unschedulable")
    assert kube.get("deployment/smol-decode")["spec"]["replicas"] == 3


def test_a_held_request_wakes_a_service_and_status_tells_what_the_gateways_saw(kube):
    report, keys = {"gateway": {"id": "g"}, "workers": []}, set()

    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.add(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(report).encode())

    with HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        ports = [{"containerPort": 8000, "$patch": "delete"}, {"name": "http", "containerPort": server.server_port}]
        gateway = {"replicas": 1, "podTemplate": {"spec": {"containers": [{"name": "gateway", "ports": ports}]}}}
        kube.apply(service(gateway=gateway, prefill={"replicas": 0}, decode={"minReplicas": 0, "maxReplicas": 2}))
        kube.await_reason("Unschedulable")
        kube("scale", "deployment/smol-decode", "--replicas=0")
        eventually(lambda: len(kube.children(kinds="pods")) == 2)
        mark_pods_ready(kube, podIP="127.0.0.1")
        kube.await_reason("ScaledToZero")
        fetched = {"prompt_tokens_by_source": {"peer": 10_000}, "transfer_seconds": 10, "transports_used": ["tcp"]}
        report |= {"held": 1, "ever_held": 1}
        eventually(lambda: kube.get("deployment/smol-decode")["spec"]["replicas"] == 1)
        report["workers"] = [
            {"id": "p", "role": "prefill", "prompt_tokens_per_second": 5000},
            {"id": "d", "role": "decode", **fetched},
        ]
        eventually(lambda: {("Normal", "Scaled"), ("Warning", "SlowTransfer")} <= set(kube.events()))
        resource, secret = kube.get("kvf/smol"), kube.get("secret/smol-keys")["data"]
        kube("delete", "kvf/smol", "--wait=false")
        server.shutdown()
    assert keys == {f"Bearer {base64.b64decode(secret['operator-key']).decode()}"}
    assert resource["metadata"]["generation"] == 1 and resource["status"]["transfer"]["transports"] == ["tcp"]
    assert "decode from 0 to 1" in resource["status"]["autoscaling"]["lastDecision"]


def test_an_object_that_is_not_ours_is_left_alone_and_delays_no_other_service(kube):
    kube("create", "service", "clusterip", "smol", "--tcp=80")
    theirs = kube.get("service/smol")
    kube.apply(service())
    kube.apply(service("other"))
    assert "Service smol" in kube.await_reason("NameTaken")["message"]
    kube.await_reason("Unschedulable", "other")
    assert kube.get("service/smol") == theirs and not kube.children(kinds="deployments")
    kube("delete", "service/smol")
    kube.await_reason("Unschedulable")


def test_an_unknown_model_is_named_and_a_silent_hub_delays_no_other_service(kube):
    kube.apply(service("silent", model={"name": hub.SILENT}))
    kube.apply(service("absent", model={"name": hub.ABSENT}))
    kube.apply(service())
    kube.await_reason("Unschedulable")
    assert hub.ABSENT in kube.await_reason("ModelNotFound", "absent")["message"]
    eventually(lambda: ("Warning", "ModelNotFound") in kube.events("absent"))
    assert not kube.children("silent", "deployments")


def test_a_route_says_that_it_needs_the_gateway_api_and_is_made_once_that_is_installed(kube):
    kube.apply(service(httpRoute={"parentRefs": [{"name": "public"}]}))
    assert "Gateway API" in kube.await_reason("ApplyFailed")["message"]
    assert len(kube.children(kinds="deployments")) == 4
    group, anything = "gateway.networking.k8s.io", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": anything}}
    names = {"kind": "HTTPRoute", "plural": "httproutes"}
    kube.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"httproutes.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
        }
    )
    kube.await_reason("Unschedulable")
    assert kube.get("httproute/smol")["spec"]["parentRefs"][0]["name"] == "public"
    kube.apply(service())
    eventually(lambda: not kube.get("httproute/smol"))
    kube("delete", f"crd/httproutes.{group}")


def test_a_spec_that_only_the_operator_or_a_child_can_refuse_is_explained_in_the_status(kube):
    kube.apply(service(engine={"kvCacheSize": "0Gi"}))
    assert "spec.engine.kvCacheSize" in kube.await_reason("InvalidSpec")["message"]
    kube.apply(service(decode={"podTemplate": {"spec": {"containers": "decode"}}}))
    assert "podTemplate" in kube.await_reason("InvalidSpec")["message"]
    kube.apply(service(decode={"resources": {"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}}}))
    message = kube.await_reason("ApplyFailed")["message"]
    assert message.startswith("Deployment smol-decode") and "less than or equal to memory limit" in message
    kube.apply(service())
    kube.await_reason("Unschedulable")


# Last, since the garbage collector takes half a minute to learn of a new kind of resource.
def test_a_deleted_service_leaves_nothing_and_its_name_can_be_used_again(kube):
    kube.apply(service())
    kube.await_reason("Unschedulable")
    first = kube.get("secret/smol-keys")["data"]
    kube("delete", "kvf/smol", "--wait=false")
    kube.apply(service())
    kube.await_reason("Unschedulable")
    assert kube.get("secret/smol-keys")["data"] != first
    kube("delete", "kvf/smol", "--wait=false")
    eventually(lambda: not kube.children())
