"""A real control plane for tests, and the real operator with the rights and the variables that the chart gives it."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests.operator import hub

CHECKOUT = Path(__file__).parents[2]
CHART = CHECKOUT / "charts/kvferry"
TOOLS = Path(os.environ.get("CLUSTER_TOOLS", CHECKOUT / ".tools/kubernetes")) / "bin"
CHILDREN = "secrets,services,deployments,ingresses,networkpolicies,poddisruptionbudgets,controllerrevisions"


def need(program):
    if not (TOOLS / program).exists():
        pytest.skip(f"{program} is not installed; run tests/cluster/cluster.sh tools")


def service(name="smol", **spec):
    return {
        "apiVersion": "serving.kvferry.dev/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"name": name},
        "spec": {"model": {"name": "org/model"}, **spec},
    }


def eventually(check, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.2)
    return result


class Refused(Exception):
    pass


def run(*command, stdin=None, env=None):
    result = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True)
    if result.returncode:
        raise Refused(result.stderr)
    return result.stdout


class Kube:
    """kubectl and helm as the cluster's administrator, in one namespace."""

    def __init__(self, folder, namespace="default"):
        self.folder = folder
        self.namespace = namespace
        self.kubeconfig = folder / "run/admin.kubeconfig"
        self._env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(folder / "run/cache")}

    def __call__(self, *arguments, stdin=None):
        return run(TOOLS / "kubectl", "-n", self.namespace, *arguments, stdin=stdin, env=self._env)

    def helm(self, *arguments):
        return run(TOOLS / "helm", "-n", self.namespace, *arguments, env=self._env)

    def new_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        return Kube(self.folder, name)

    def apply(self, manifest, *options):
        return self("apply", "-f-", *options, stdin=json.dumps(manifest))

    def patch(self, what, change, *options):
        self("patch", what, "--type=merge", "-p", json.dumps(change), *options)

    def get(self, what):
        return json.loads(self("get", what, "-ojson", "--ignore-not-found") or "null")

    def children(self, name="smol", kinds=CHILDREN):
        items = json.loads(self("get", kinds, "-ojson", "-l", f"app.kubernetes.io/instance={name}"))["items"]
        return {f"{item['kind']}/{item['metadata']['name']}": item for item in items}

    def await_reason(self, reason, name="smol"):
        """Wait until the Ready condition is about the present spec and gives this reason."""

        def check():
            resource = self.get(f"kvf/{name}")
            for condition in resource.get("status", {}).get("conditions", []):
                current = condition["observedGeneration"] == resource["metadata"]["generation"]
                if current and (condition["type"], condition["reason"]) == ("Ready", reason):
                    return condition

        return eventually(check)

    def events(self, name="smol"):
        items = self.get("events")["items"]
        mine = (item for item in items if item["involvedObject"]["kind"] == "InferenceService")
        return [(item["type"], item["reason"]) for item in mine if item["involvedObject"]["name"] == name]

    def install_chart(self, *options):
        values = f"image.repository=registry.example.com/kvferry,hubEndpoint={hub.endpoint()}"
        self.helm("install", "kvferry", CHART, "--set", values, *options)

    def operator_env(self, server=None, **settings):
        """The environment of the chart's pod, with its ServiceAccount's token in a kubeconfig."""
        pod = self.get("deployment/kvferry-operator")["spec"]["template"]["spec"]
        config = yaml.safe_load(self.kubeconfig.read_text())
        config["users"][0]["user"] = {"token": self("create", "token", pod["serviceAccountName"]).strip()}
        if server:
            config["clusters"][0]["cluster"]["server"] = server
        path = self.folder / f"{self.namespace}.kubeconfig"
        path.write_text(yaml.safe_dump(config))
        env = {variable["name"]: variable["value"] for variable in pod["containers"][0]["env"]}
        del env["KVFERRY_HEALTH_PORT"]  # It would listen on every interface.
        return env | {"KUBECONFIG": str(path), "TMPDIR": str(self.folder)} | settings


@contextlib.contextmanager
def control_plane_in(folder):
    """A control plane with no node, on which the chart is installed. The chart's own pod stays pending."""
    script, env = CHECKOUT / "tests/cluster/cluster.sh", os.environ | {"CLUSTER_DIR": str(folder)}
    try:
        run(script, "up", env=env)
        system = Kube(folder).new_namespace("kvferry-system")
        system.install_chart()
        yield system
    finally:
        run(script, "down", env=env)


OPERATOR = [sys.executable, "-m", "kvferry", "operator"]


@contextlib.contextmanager
def operator(env):
    with subprocess.Popen(OPERATOR, env=env) as process:
        try:
            yield process
        finally:
            process.kill()
