"""The operator's process through restarts and outages, with rights in one namespace only."""

import contextlib
import re
import select
import socket
import socketserver
import subprocess
import threading
from urllib.parse import urlsplit

import yaml

from tests.operator.kube import OPERATOR, eventually, operator, service


def install(kube, **settings):
    kube.install_chart("--set", f"watchNamespace={kube.namespace}")
    return kube.operator_env(**settings)


def applies(kube):
    """How many server-side applies the API server has handled. Nothing but the operator makes any here."""
    counts = re.findall(r'^apiserver_request_total{.*verb="APPLY".*} (\d+)', kube("get", "--raw", "/metrics"), re.M)
    return sum(map(int, counts))


def test_an_operator_that_was_killed_keeps_the_secrets_and_catches_up(kube):
    env = install(kube)
    kube.apply(service())
    with operator(env):
        kube.await_reason("Unschedulable")
    before = kube.children()
    kube.patch("kvf/smol", {"spec": {"prefill": {"replicas": 0}}})
    with operator(env):
        kube.await_reason("Unschedulable")
        after = kube.children()
    assert after["Secret/smol-keys"] == before["Secret/smol-keys"]
    assert {name for name in before if after[name].get("spec") != before[name].get("spec")} == {
        "Deployment/smol-prefill"
    }


def test_a_pass_writes_only_what_has_changed(kube):
    kube.apply(service())
    with operator(install(kube)):
        kube.await_reason("Unschedulable")

        def cost_of_a_repair():
            start = applies(kube)
            kube("delete", "service/smol-redis")
            eventually(lambda: kube.get("service/smol-redis"))
            return applies(kube) - start

        # The first repairs can overlap the passes that follow the Deployments' own progress.
        eventually(lambda: cost_of_a_repair() == 1)


def test_an_operator_without_the_rights_it_needs_says_so_and_exits(kube):
    env = install(kube)
    del env["KVFERRY_NAMESPACE"]
    result = subprocess.run(OPERATOR, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert re.search("refused the operator.*inferenceservices.*cluster scope", result.stderr)
    assert "Traceback" not in result.stderr


@contextlib.contextmanager
def stalling_proxy(target):
    """Yields a port, and a function after which the connections open by then stay open but carry nothing."""
    flowing, closed = set(), threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            flowing.add(self)
            with contextlib.suppress(OSError), socket.create_connection(target) as upstream:
                other = {self.request: upstream, upstream: self.request}
                while source := select.select(list(other), [], [])[0][0]:
                    if self not in flowing:
                        closed.wait()
                    if closed.is_set() or not (data := source.recv(65536)):
                        return
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_address[1], flowing.clear
        finally:
            closed.set()
            server.shutdown()


def test_an_edit_made_while_every_connection_is_stalled_still_takes_effect(kube):
    server = urlsplit(yaml.safe_load(kube.kubeconfig.read_text())["clusters"][0]["cluster"]["server"])
    kube.apply(service())
    with (
        stalling_proxy((server.hostname, server.port)) as (port, stall),
        operator(install(kube, server=f"https://127.0.0.1:{port}", KVFERRY_WATCH_TIMEOUT="2")),
    ):
        kube.await_reason("Unschedulable")
        stall()
        kube.patch("kvf/smol", {"spec": {"decode": {"replicas": 2}}})
        eventually(lambda: kube.get("deployment/smol-decode")["spec"]["replicas"] == 2)


# Last, since the garbage collector takes half a minute to learn of a new kind of resource.
def test_a_service_is_deleted_with_its_children_while_the_operator_is_down(kube):
    kube.apply(service())
    with operator(install(kube)):
        kube.await_reason("Unschedulable")
    kube("delete", "kvf/smol", "--timeout=60s")
    eventually(lambda: not kube.children())
