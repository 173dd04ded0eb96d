"""How long the operator takes over many services made at once, on a real control plane and under the chart's RBAC.

Three more services come first, and are broken: an unknown model, a hub that never answers, and a refused Deployment.
The control plane has no node, so a service has converged once its status counts the Deployments made for it.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.operator import hub
from tests.operator.kube import TOOLS, Kube, control_plane_in, operator, service

_BROKEN = [
    service("absent", model={"name": hub.ABSENT}),
    service("silent", model={"name": hub.SILENT}),
    service("refused", decode={"resources": {"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}}}),
]


def converge(kube: Kube, count: int) -> float:
    """Seconds from before the first service is sent until the last one has converged."""
    names = [f"service-{number}" for number in range(count)]
    columns = (
        r'jsonpath={.metadata.name} {.status.gateway.replicas}{.status.prefill.replicas}{.status.decode.replicas}{"\n"}'
    )
    command = [TOOLS / "kubectl", "--kubeconfig", kube.kubeconfig, "-n", kube.namespace, "get", "kvf", "-wo", columns]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            assert watch.stdout
            start, waiting = time.monotonic(), set(names)
            manifests = {"apiVersion": "v1", "kind": "List", "items": [*_BROKEN, *map(service, names)]}
            kube("create", "--validate=false", "-f-", stdin=json.dumps(manifests))
            for line in watch.stdout:
                name, _, replicas = line.strip().partition(" ")
                if replicas == "211":
                    waiting.discard(name)
                if not waiting:
                    return time.monotonic() - start
            raise RuntimeError(f"the watch ended with {len(waiting)} services to go")
        finally:
            watch.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=200)
    count = parser.parse_args().services
    with (
        tempfile.TemporaryDirectory() as folder,
        control_plane_in(Path(folder)) as system,
        operator(system.operator_env(KVFERRY_LOG_LEVEL="warning")) as running,
    ):
        kube = system.new_namespace("many")
        kube.apply(service("first"))
        kube.await_reason("Unschedulable", "first")
        processes = {"operator": psutil.Process(running.pid)} | {
            file.name: psutil.Process(int(file.read_text().split()[0])) for file in Path(folder, "run/pids").iterdir()
        }
        before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
        print(f"{count} services converged in {converge(kube, count):.1f} s")
        for name, process in processes.items():
            seconds, mebibytes = sum(process.cpu_times()[:2]) - before[name], process.memory_info().rss >> 20
            print(f"  {name:<20}{seconds:6.1f} s of CPU{mebibytes:6} MiB")


if __name__ == "__main__":
    main()
