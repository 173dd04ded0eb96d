"""The real Deployment controller must hold old workers back as the simulated one does. The test plays the kubelet."""

import json

from tests.operator.kube import eventually, operator, service

LONG_AGO = {"type": "Ready", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
CRASHED = {"terminated": {"exitCode": 1, "message": "no such kernel"}}


def pods(kube, component, image):
    found = kube.children(kinds="pods").items()
    containers = ((name, pod["spec"]["containers"][0]) for name, pod in found)
    return [name for name, container in containers if (container["name"], container["image"]) == (component, image)]


def report(kube, component, image, **status):
    for name in eventually(lambda: pods(kube, component, image)):
        kube("patch", name, "--subresource=status", "-p", json.dumps({"status": {"phase": "Running", **status}}))


def test_old_workers_stay_until_the_gateways_have_changed_and_a_crash_brings_all_back(control_plane, kube):
    with operator(control_plane.operator_env(KVFERRY_NAMESPACE=kube.namespace)):
        kube.apply(service(image="old", prefill={"replicas": 0}, gateway={"replicas": 1}))
        for component in ("decode", "redis", "gateway"):
            report(kube, component, "old", conditions=[LONG_AGO])
        kube.await_reason("Ready")
        workers = pods(kube, "decode", "old")

        kube.patch("kvf/smol", {"spec": {"image": "new"}})
        eventually(lambda: pods(kube, "decode", "new"))
        assert not pods(kube, "gateway", "new")
        report(kube, "decode", "new", conditions=[LONG_AGO])
        eventually(lambda: kube.get("deployment/smol-decode")["status"].get("readyReplicas") == 2)
        container = {"name": "gateway", "image": "new", "imageID": "", "ready": False, "restartCount": 2}
        report(kube, "gateway", "new", containerStatuses=[container | {"state": CRASHED}])

        eventually(lambda: kube.get("kvf/smol")["status"]["rollout"]["phase"] == "Failed")
        assert "no such kernel" in kube.await_reason("Crashing")["message"]
        assert pods(kube, "decode", "old") == workers
        assert not pods(kube, "decode", "new") + pods(kube, "gateway", "new")
        eventually(lambda: len(kube.children(kinds="controllerrevisions")) == 1)
