import base64
import re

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


def children(stored=CREDENTIALS, **spec):
    fleet = Fleet(OWNER, parse(**spec), stored, OperatorSettings(image="kvferry:1"))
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


@pytest.fixture
def settings_of(monkeypatch):
    """What the real command line makes of a pod's arguments and variables."""

    def read(made, component):
        (name,) = container(made, component)["args"]
        with monkeypatch.context() as patch:
            for variable, value in environment(made, component).items():
                patch.setenv(variable, value)
            values = get_command(app).commands[name].make_context(name, []).params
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
    assert [key.get_secret_value() for key in gateway.api_key] == [base64.b64decode(CREDENTIALS["api-key"]).decode()]
    for role in ("prefill", "decode"):
        assert made[f"Service/smol-{role}"]["spec"]["clusterIP"] == "None"
        assert "KVFERRY_API_KEY" not in environment(made, role)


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


def test_a_gateway_is_ready_from_its_first_worker_on_and_no_probe_kills_a_pod_that_waits():
    made = children()
    gateway = container(made, "gateway")
    startup = gateway["startupProbe"]
    assert startup["httpGet"]["path"] == "/health"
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
        assert ("KVFERRY_API_KEY" in env) == (component == "gateway")
        assert container(made, component)["args"] == [component]


def restarted(before, after):
    return {name for name in ("gateway", "prefill", "decode", "redis") if pod(before, name) != pod(after, name)}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"prefill": {"replicas": 0}, "decode": {"replicas": 9}, "ingress": {"host": "a.example.com"}}, set()),
        ({"api": {"disaggregate": "never"}}, {"gateway"}),
        ({"prefill": {"engine": {"maxNumSeqs": 4}}}, {"prefill"}),
        ({"stored": {**CREDENTIALS, "api-key": "bWluZQ=="}}, {"gateway"}),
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
