"""A service under test, in a namespace of its own, as its administrator sees it through kubectl."""

import base64
import json
import time
from pathlib import Path
from string import Template

from tests.operator.kube import Kube

SPARE_GPUS = 8


def until(what, check, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(1.5)
    return result


class Service:
    def __init__(self, folder, namespace):
        self.kube = Kube(folder).new_namespace(namespace)
        self.host = f"{namespace}.example.com"
        self._gpu = f"example.com/{namespace}-gpu"  # a number in the node's status, which the scheduler counts
        self.offer_gpus(SPARE_GPUS)
        if not self.get():
            manifests = Template(Path(__file__).with_name("service.yaml").read_text())
            text = manifests.substitute(namespace=namespace, host=self.host, gpu=self._gpu, models=folder / "run/e2e")
            self.kube("apply", "-f-", stdin=text)

    def get(self):
        return self.kube.get("kvf/smol")

    def change(self, **spec):
        self.kube.patch("kvf/smol", {"spec": spec})

    def condition(self, name):
        """The condition if it is about the present spec, and otherwise an empty one."""
        resource = self.get()
        for condition in resource.get("status", {}).get("conditions", []):
            if condition["type"] == name and condition["observedGeneration"] == resource["metadata"]["generation"]:
                return condition
        return {}

    def pods(self, *components):
        pods = json.loads(self.kube("get", "pods", "-l", "app.kubernetes.io/instance=smol", "-ojson"))["items"]
        return [pod for pod in pods if not components or component(pod) in components]

    def names(self, *components):
        return {pod["metadata"]["name"] for pod in self.pods(*components)}

    def pod_at(self, address):
        return next(pod["metadata"]["name"] for pod in self.pods() if pod["status"].get("podIP") == address)

    def settle(self):
        """Waits until the service is Ready, and every pod that is on its way in or out has got there."""

        def settled():
            return self.condition("Ready").get("status") == "True" and all(map(_steady, self.pods()))

        until("the service to be Ready", settled)
        for pod in self.pods():
            assert not pod["status"]["containerStatuses"][0]["restartCount"], f"{pod['metadata']['name']} restarted"

    def resize(self, prefill, decode):
        counts = {"prefill": prefill, "decode": decode}
        self.change(**{role: {"replicas": n, "minReplicas": None, "maxReplicas": None} for role, n in counts.items()})
        until("the workers", lambda: all(len(self.pods(role)) == count for role, count in counts.items()))
        self.settle()

    def offer_gpus(self, count):
        self.kube.patch("node/node1", {"status": {"capacity": {self._gpu: str(count)}}}, "--subresource=status")
        until("GPUs", lambda: self.kube.get("node/node1")["status"]["allocatable"].get(self._gpu) == str(count))

    def limit_cpu(self, pod, cpu):
        """Slows a running worker down, or lets it speed up again, without a restart."""
        change = {"spec": {"containers": [{"name": "decode", "resources": {"limits": {"cpu": cpu}}}]}}
        self.kube("patch", "pod", pod, "--subresource=resize", "-p", json.dumps(change))

    def key(self):
        return base64.b64decode(self.kube.get("secret/smol-keys")["data"]["api-key"]).decode().split()[0]

    def set_keys(self, *keys):
        self.kube.patch("secret/smol-keys", {"stringData": {"api-key": " ".join(keys)}})


def component(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]


def _steady(pod):
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in pod["status"].get("conditions", []))
    return ready and "deletionTimestamp" not in pod["metadata"]
