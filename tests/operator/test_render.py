import base64
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from kvferry import flags
from kvferry.main import app
from kvferry_operator import credentials
from kvferry_operator.owner import CHILD_KINDS, Owner
from kvferry_operator.pods import Fleet
from kvferry_operator.render import render, url
from kvferry_operator.settings import OperatorSettings
from kvferry_operator.spec import Spec
from kvferry_protocol.settings import GatewaySettings, WorkerSettings
from tests.operator.kube import CHECKOUT, service

OWNER = Owner("team", "smol", "uid-1")
CREDENTIALS = credentials.complete({})


def parse(**spec):
    return Spec.model_validate(service(**spec)["spec"])


def children(stored=CREDENTIALS, operator=None, commit=None, **spec):
    fleet = Fleet(OWNER, parse(**spec), stored, OperatorSettings(image="kvferry:1", **operator or {}), commit)
    return {f"{child['kind']}/{child['metadata']['name']}": child for child in render(fleet)}


def pod(made, component):
    return made[f"Deployment/smol-{component}"]["spec"]["template"]


def container(made, component):
    return pod(made, component)["spec"]["containers"][0]


def environment(made, component):
    """The variables as the kubelet hands them over."""
    env = {}
    for variable in container(made, component)["env"]:
        if "value" in variable:
            value = re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", variable["value"])
        else:
            source = variable["valueFrom"]["secretKeyRef"]
            value = base64.b64decode(made[f"Secret/{source['name']}"]["data"][source["key"]]).decode()
        env[variable["name"]] = value
    return env


def mounted(made, component, path):
    """The source of the volume at a path."""
    (name,) = (mount["name"] for mount in container(made, component)["volumeMounts"] if mount["mountPath"] == path)
    (volume,) = (volume for volume in pod(made, component)["spec"]["volumes"] if volume["name"] == name)
    return {key: value for key, value in volume.items() if key != "name"}


def key_files(made):
    """The Secret and the key behind each of a gateway's files."""
    sources = [source["secret"] for source in mounted(made, "gateway", "/keys")["projected"]["sources"]]
    return {f"/keys/{item['path']}": (source["name"], item["key"]) for source in sources for item in source["items"]}


@pytest.fixture
def settings_of(monkeypatch):
    """What the real command line makes of a pod's arguments and variables."""

    def read(made, component):
        name, *args = container(made, component)["args"]
        with monkeypatch.context() as patch:
            for variable, value in environment(made, component).items():
                patch.setenv(variable, value)
            values = get_command(app).commands[name].make_context(name, args).params
        del values["listener_fd"]
        values = {field: value for field, value in values.items() if value != ()}
        return flags.parse(GatewaySettings if name == "gateway" else WorkerSettings, values)

    return read


def selects(selector, labels):
    excluded = any(labels.get(rule["key"]) in rule["values"] for rule in selector.get("matchExpressions", []))
    return selector["matchLabels"].items() <= labels.items() and not excluded


@pytest.mark.parametrize("path", sorted((CHECKOUT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_renders_owned_children_in_a_safe_order(path):
    made = children(**yaml.safe_load(path.read_text())["spec"]).values()
    kinds = [child["kind"] for child in made]
    assert kinds == sorted(kinds, key=list(CHILD_KINDS).index)
    assert all(OWNER.owns(child) for child in made)


def test_the_processes_of_a_service_find_and_trust_each_other(settings_of):
    made = children()
    gateway, prefill, decode = (settings_of(made, component) for component in ("gateway", "prefill", "decode"))
    assert gateway.workers == [f"smol-prefill.team.svc:{prefill.port}", f"smol-decode.team.svc:{decode.port}"]
    assert gateway.fleet_secret == prefill.fleet_secret == decode.fleet_secret
    password = environment(made, "redis")["REDIS_PASSWORD"]
    for settings in (gateway, prefill, decode):
        assert (settings.model, settings.host) == ("org/model", "0.0.0.0")
        assert settings.redis_url.get_secret_value() == f"redis://:{password}@smol-redis.team.svc:6379"
    assert [key_files(made)[path] for path in gateway.api_key_file] == [
        ("smol-keys", "operator-key"),
        ("smol-keys", "api-key"),
    ]
    for role in ("prefill", "decode"):
        assert made[f"Service/smol-{role}"]["spec"]["clusterIP"] == "None"
        assert "api-key" not in str(pod(made, role))


def test_a_roles_settings_win_over_the_shared_ones_even_where_they_equal_the_default(settings_of):
    shared = {"dtype": "float32", "kvCacheSize": "1Gi", "enforceEager": True, "hfOverrides": {"a": [1]}, "pageSize": 32}
    made = children(engine=shared, decode={"engine": {"kvCacheSize": " 2 GiB", "enforceEager": False}})
    prefill, decode = settings_of(made, "prefill"), settings_of(made, "decode")
    assert (prefill.kv_cache_size, prefill.enforce_eager) == (2**30, True)
    assert (decode.kv_cache_size, decode.enforce_eager) == (2**31, False)
    assert (decode.dtype, decode.hf_overrides, decode.page_size) == ("float32", {"a": [1]}, 32)


def test_users_text_is_not_expanded_by_the_kubelet(settings_of):
    template = "costs $5, $$6 or $(KVFERRY_MODEL) $(REDIS_PASSWORD)\n{{ messages }}"
    assert settings_of(children(api={"chatTemplate": template}), "gateway").chat_template == template


@pytest.mark.parametrize(("path", "folder"), [(None, "/model"), ("a/b/", "/model/a/b"), ("/a", "/model/a")])
def test_a_model_on_a_volume_is_mounted_read_only_and_keeps_its_name(settings_of, path, folder):
    claim = {"persistentVolumeClaim": {"claimName": "weights"}}
    made = children(model={"name": "mine", "volume": claim, "path": path})
    for component in ("gateway", "prefill", "decode"):
        assert settings_of(made, component).model == folder
        assert {"name": "model", **claim} in pod(made, component)["spec"]["volumes"]
        assert {"name": "model", "mountPath": "/model", "readOnly": True} in container(made, component)["volumeMounts"]
    assert settings_of(made, "gateway").served_model_name == "mine"


def test_a_hub_model_gets_its_revision_and_its_token():
    made = children(model={"name": "org/model", "revision": "v2", "tokenSecretRef": {"name": "hub"}})
    for component in ("gateway", "prefill", "decode"):
        env = container(made, component)["env"]
        assert {"name": "KVFERRY_REVISION", "value": "v2"} in env
        assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}} in env


def test_only_the_role_with_a_gpu_asks_for_one_and_it_frees_the_card_before_a_rollout(settings_of):
    made = children(decode={"gpus": 1, "gpuResource": "amd.com/gpu", "resources": {"limits": {"memory": "8Gi"}}})
    assert container(made, "decode")["resources"] == {"limits": {"memory": "8Gi", "amd.com/gpu": 1}}
    assert pod(made, "decode")["spec"]["tolerations"][0]["key"] == "amd.com/gpu"
    assert settings_of(made, "decode").device == "cuda"
    assert made["Deployment/smol-decode"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert "limits" not in container(made, "prefill")["resources"]
    assert made["Deployment/smol-prefill"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_a_gateway_is_ready_without_workers_and_no_probe_kills_a_pod_that_waits():
    made = children()
    gateway = container(made, "gateway")
    startup = gateway["startupProbe"]
    assert startup["httpGet"]["path"] == "/live"
    assert startup["failureThreshold"] * startup["periodSeconds"] > 365 * 86400
    for component in ("gateway", "prefill", "decode"):
        assert "tcpSocket" in container(made, component)["readinessProbe"]
        assert "livenessProbe" not in container(made, component)
        assert pod(made, component)["spec"]["terminationGracePeriodSeconds"] >= 300
    assert made["Deployment/smol-decode"]["spec"]["minReadySeconds"] >= 30


def test_every_port_behind_the_gateway_needs_a_secret_that_is_on_no_command_line():
    made = children()
    password = environment(made, "redis")["REDIS_PASSWORD"]
    assert 'requirepass "$REDIS_PASSWORD"' in container(made, "redis")["command"][-1]
    for component in ("gateway", "prefill", "decode"):
        env = environment(made, component)
        assert env["KVFERRY_REDIS_URL"].startswith(f"redis://:{password}@") and env["KVFERRY_FLEET_SECRET"]
        assert ("KVFERRY_API_KEY_FILE" in env) == (component == "gateway")
        assert container(made, component)["args"] == [
            component,
            *(f"--api-key-file={path}" for path in env.get("KVFERRY_API_KEY_FILE", "").split()),
        ]


def restarted(before, after):
    return {name for name in ("gateway", "prefill", "decode", "redis") if pod(before, name) != pod(after, name)}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"prefill": {"replicas": 0}, "decode": {"replicas": 9}, "ingress": {"host": "a.example.com"}}, set()),
        ({"api": {"disaggregate": "never"}}, {"gateway"}),
        ({"prefill": {"engine": {"maxNumSeqs": 4}}}, {"prefill"}),
        ({"stored": {**CREDENTIALS, "api-key": "bWluZQ==", "operator-key": "bWluZQ=="}}, set()),
        ({"decode": {"replicas": 0}, "httpRoute": {"parentRefs": [{"name": "edge"}]}}, set()),
        ({"decode": {"minReplicas": 0, "maxReplicas": 4}, "autoscaling": {"idleSeconds": 60}}, set()),
        ({"stored": credentials.complete({})}, {"gateway", "prefill", "decode", "redis"}),
    ],
)
def test_a_change_restarts_only_the_pods_that_it_concerns(change, expected):
    assert restarted(children(), children(**change)) == expected


def test_stored_secrets_are_kept_and_missing_or_blank_ones_are_generated():
    completed = credentials.complete({"api-key": "bWluZQo=", "fleet-secret": "Cg=="})
    assert completed["api-key"] == "bWluZQo="
    assert len(base64.b64decode(completed["fleet-secret"])) == len(base64.b64decode(completed["redis-password"])) == 64
    assert credentials.complete(completed) == completed


def test_no_secret_appears_outside_the_secret():
    made = children(ingress={"host": "a.example.com"})
    del made["Secret/smol-keys"]
    for value in CREDENTIALS.values():
        assert value not in str(made) and base64.b64decode(value).decode() not in str(made)


def test_workers_and_redis_admit_only_their_own_service():
    made = children()
    policy = made["NetworkPolicy/smol-internal"]["spec"]
    labels = {name: pod(made, name)["metadata"]["labels"] for name in ("gateway", "prefill", "decode", "redis")}
    assert {name for name in labels if selects(policy["podSelector"], labels[name])} == {"prefill", "decode", "redis"}
    ((rule,), (peer,)) = policy["ingress"], policy["ingress"][0]["from"]
    assert "ports" not in rule
    assert all(selects(peer["podSelector"], own) for own in labels.values())
    assert not selects(peer["podSelector"], Owner("team", "other", "uid-2").labels("decode"))
    assert not [name for name in children(networkPolicy={"enabled": False}) if name.startswith("NetworkPolicy")]


def test_the_ingress_suits_long_streams_and_the_users_annotations_win():
    nginx = "nginx.ingress.kubernetes.io/"
    ingress = {
        "host": "llm.example.com",
        "className": "edge",
        "tlsSecretRef": {"name": "cert"},
        "annotations": {nginx + "proxy-send-timeout": "60"},
    }
    made = children(ingress=ingress)["Ingress/smol"]
    annotations = made["metadata"]["annotations"]
    assert annotations[nginx + "proxy-buffering"] == "off"
    assert (annotations[nginx + "proxy-read-timeout"], annotations[nginx + "proxy-send-timeout"]) == ("3600", "60")
    assert [path["path"] for path in made["spec"]["rules"][0]["http"]["paths"]] == ["/v1", "/health", "/fleet"]
    assert made["spec"]["ingressClassName"] == "edge"
    assert made["spec"]["tls"] == [{"hosts": ["llm.example.com"], "secretName": "cert"}]
    assert url(OWNER, parse(ingress=ingress)) == "https://llm.example.com"
    assert url(OWNER, parse()) == "http://smol.team.svc:8000"


def test_an_http_route_allows_long_answers_and_hides_the_metrics():
    route = {"parentRefs": [{"name": "edge", "sectionName": "tls"}], "hostnames": ["*.example.com", "llm.example.com"]}
    made = children(httpRoute=route)["HTTPRoute/smol"]["spec"]
    (rule,) = made.pop("rules")
    assert made == route
    assert [match["path"]["value"] for match in rule["matches"]] == ["/v1", "/health", "/fleet"]
    assert (rule["backendRefs"], rule["timeouts"]) == ([{"name": "smol", "port": 8000}], {"request": "3600s"})
    assert "timeouts" not in children(httpRoute=route | {"timeoutSeconds": 0})["HTTPRoute/smol"]["spec"]["rules"][0]
    assert url(OWNER, parse(httpRoute=route | {"scheme": "https"})) == "https://llm.example.com"
    assert url(OWNER, parse(httpRoute=route | {"hostnames": []})) == "http://smol.team.svc:8000"


def test_with_tenants_the_generated_key_is_not_accepted_but_the_operators_is(settings_of):
    made = children(tenantsSecretRef={"name": "tenants"})
    gateway, files = settings_of(made, "gateway"), key_files(made)
    assert files[gateway.tenants_file] == ("tenants", "tenants.yaml")
    assert [files[path] for path in gateway.api_key_file] == [("smol-keys", "operator-key")]
    assert len(files) == 2 and not gateway.api_key


def test_an_outside_redis_takes_the_place_of_the_managed_one():
    made = children(redis={"urlSecretRef": {"name": "cache"}})
    assert not [name for name in made if "redis" in name]
    variable = {"name": "KVFERRY_REDIS_URL", "valueFrom": {"secretKeyRef": {"name": "cache", "key": "url"}}}
    assert all(variable in container(made, component)["env"] for component in ("gateway", "prefill", "decode"))


def test_all_pods_load_the_resolved_commit_through_one_cache_from_the_operators_hub():
    claim = {"persistentVolumeClaim": {"claimName": "hub"}}
    model = {"name": "org/model", "revision": "main", "cache": claim}
    made = children(operator={"hub_endpoint": "https://hub.example.com"}, commit="c" * 40, model=model)
    for component in ("gateway", "prefill", "decode"):
        env = environment(made, component)
        assert (env["KVFERRY_REVISION"], env["HF_ENDPOINT"]) == ("c" * 40, "https://hub.example.com")
        assert mounted(made, component, env["HF_HUB_CACHE"]) == claim
        assert pod(made, component)["spec"]["securityContext"]["fsGroup"]


def test_a_services_own_pull_secrets_win_over_the_operators():
    operator = {"service_pull_secrets": ["shared"]}
    assert pod(children(operator=operator), "redis")["spec"]["imagePullSecrets"] == [{"name": "shared"}]
    made = children(operator=operator, imagePullSecrets=[{"name": "own"}])
    assert pod(made, "redis")["spec"]["imagePullSecrets"] == [{"name": "own"}]


def test_a_disk_cache_is_on_its_volume_or_else_claims_the_nodes_disk(settings_of):
    claim = {"persistentVolumeClaim": {"claimName": "pages"}}
    made = children(prefill={"diskCache": {"size": "2Gi"}}, decode={"diskCache": {"size": "4GiB", "volume": claim}})
    prefill, decode = settings_of(made, "prefill"), settings_of(made, "decode")
    assert (prefill.disk_cache_size, mounted(made, "prefill", prefill.disk_cache_dir)) == (2**31, {"emptyDir": {}})
    assert (decode.disk_cache_size, mounted(made, "decode", decode.disk_cache_dir)) == (2**32, claim)
    assert container(made, "prefill")["resources"]["requests"]["ephemeral-storage"] == str(2**31)
    assert "ephemeral-storage" not in container(made, "decode")["resources"]["requests"]
    assert settings_of(children(), "decode").disk_cache_dir is None


def test_rdma_gives_workers_alone_the_devices_and_one_capability():
    made = children(rdma={"resource": "rdma/hca", "count": 2})
    for role in ("prefill", "decode"):
        worker = container(made, role)
        assert worker["resources"]["limits"] == {"rdma/hca": 2}
        assert worker["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
        assert pod(made, role)["spec"]["securityContext"]["runAsNonRoot"]
    assert restarted(children(), made) == {"prefill", "decode"}


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setcap"), reason="needs root and setcap")
def test_an_rdma_worker_that_is_not_root_holds_ipc_lock_and_keeps_its_library_path():
    worker = container(children(rdma={"resource": "rdma/hca"}), "decode")
    with tempfile.TemporaryDirectory() as name:  # Another user cannot enter tmp_path.
        folder = Path(name)
        folder.chmod(0o755)
        (install,) = re.findall(r"cp /usr/bin/setpriv.*\n.*setcap [^\\]*", (CHECKOUT / "Dockerfile").read_text())
        subprocess.run(install.replace("/usr/local/bin", name), shell=True, check=True)
        (folder / "kvferry").write_text('#!/bin/sh\necho "$1" "$LD_LIBRARY_PATH"; grep CapEff /proc/self/status')
        (folder / "kvferry").chmod(0o755)
        output = subprocess.check_output(
            [*worker["command"][2:], *worker["args"]],  # without tini
            env={"PATH": f"{name}:{os.defpath}", "LD_LIBRARY_PATH": "/drivers"},
            user=10001,
            text=True,
        )
    assert output.split() == ["decode", "/drivers", "CapEff:", f"{1 << 14:016x}"]


@pytest.mark.parametrize(
    ("spec", "seconds"),
    [
        ({}, 600),
        ({"api": {"restartTimeout": 5}}, 5),
        ({"api": {"restartTimeout": 5}, "decode": {"minReplicas": 0, "maxReplicas": 1}}, 600),
        ({"api": {"restartTimeout": 5}, "autoscaling": {"wakeSeconds": 90}}, 90),
    ],
)
def test_a_request_waits_long_enough_for_a_worker_to_start_unless_told_otherwise(settings_of, spec, seconds):
    assert settings_of(children(**spec), "gateway").wake_timeout == seconds


def test_a_drain_takes_one_pod_of_a_component_at_a_time():
    made = children()
    for component in ("gateway", "prefill", "decode"):
        budget = made[f"PodDisruptionBudget/smol-{component}"]["spec"]
        assert budget["maxUnavailable"] == 1
        assert budget["selector"] == made[f"Deployment/smol-{component}"]["spec"]["selector"]


def test_an_overlay_reaches_its_own_component_and_cannot_take_it_out_of_the_selectors():
    overlay = {
        "metadata": {"labels": {"team": "search", "app.kubernetes.io/component": "gateway"}},
        "spec": {"nodeSelector": {"pool": "a"}, "containers": [{"name": "redis", "image": "redis:8"}]},
    }
    made = children(redis={"podTemplate": overlay})
    assert restarted(children(), made) == {"redis"}
    assert pod(made, "redis")["metadata"]["labels"] == OWNER.labels("redis") | {"team": "search"}
    assert pod(made, "redis")["spec"]["nodeSelector"] == {"pool": "a"}
    assert container(made, "redis") == container(children(), "redis") | {"image": "redis:8"}
