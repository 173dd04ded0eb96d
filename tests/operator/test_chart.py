import json
from importlib import metadata

import pytest
import yaml

from kvferry_operator.cluster import plural
from kvferry_operator.owner import CHILD_KINDS, Owner
from kvferry_protocol.settings import env_name
from tests.operator.kube import CHART, TOOLS, Refused, eventually, need, run


def template(*values):
    need("helm")
    text = run(TOOLS / "helm", "template", "kvferry", CHART, *(f"--set={value}" for value in values))
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text)}


def test_the_chart_is_for_this_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == metadata.version("kvferry")


@pytest.mark.parametrize(
    ("values", "image"),
    [
        (["image.repository=registry:5000/kvferry", "image.tag=v2"], "registry:5000/kvferry:v2"),
        (["image.repository=registry/kvferry"], f"registry/kvferry:{metadata.version('kvferry')}"),
        (["image.repository=registry/kvferry:v3"], "registry/kvferry:v3"),
    ],
)
def test_the_operator_runs_and_hands_out_the_given_image(values, image):
    (container,) = template(*values)["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == image
    assert {"name": "KVFERRY_IMAGE", "value": image} in container["env"]


@pytest.mark.parametrize(
    ("values", "named"), [([], "build the Dockerfile"), (["image.repository=r", "watchNamspace=a"], "watchNamspace")]
)
def test_missing_and_misspelt_values_are_named(values, named):
    with pytest.raises(Refused, match=named):
        template(*values)


def test_watching_one_namespace_takes_no_rights_outside_it():
    manifests = template("image.repository=r", "watchNamespace=team")
    assert set(manifests) == {"ServiceAccount", "Role", "RoleBinding", "Deployment", "ConfigMap"}
    assert manifests["Role"]["metadata"]["namespace"] == manifests["RoleBinding"]["metadata"]["namespace"] == "team"


def test_by_default_the_dashboard_ships_and_nothing_needs_the_prometheus_operator():
    manifests = template("image.repository=r")
    assert not {"PodMonitor", "PrometheusRule"} & manifests.keys()
    dashboard = manifests["ConfigMap"]
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert json.loads(dashboard["data"]["kvferry.json"]) == json.loads((CHART / "files/dashboard.json").read_text())


def test_on_request_prometheus_gets_the_rules_and_scrapes_the_gateways():
    wanted = "podMonitor.enabled=true", "prometheusRule.enabled=true", "prometheusRule.labels.release=mine"
    manifests = template("image.repository=r", "dashboard.enabled=false", "watchNamespace=team", *wanted)
    rule, monitor = manifests["PrometheusRule"], manifests["PodMonitor"]["spec"]
    assert "ConfigMap" not in manifests
    assert rule["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert rule["metadata"]["labels"]["release"] == "mine"
    gateway, decode = map(Owner("team", "smol", "uid").labels, ("gateway", "decode"))
    selector = monitor["selector"]["matchLabels"].items()
    assert selector <= gateway.items() and not selector <= decode.items()
    assert (gateway[monitor["jobLabel"]], monitor["namespaceSelector"]) == ("smol", {"matchNames": ["team"]})


def test_the_operators_pod_is_admitted_at_the_restricted_level(control_plane):
    assert len(eventually(lambda: control_plane.children("kvferry", "pods"))) == 1


def test_the_chart_renders_the_same_every_time_and_grants_no_wildcard():
    manifests = template("image.repository=r")
    assert manifests == template("image.repository=r")
    assert "*" not in str(manifests["ClusterRole"]["rules"])


def test_the_role_covers_every_child_and_lets_the_operator_write_no_spec_and_no_pod():
    rules = template("image.repository=r")["ClusterRole"]["rules"]
    verbs = {resource: set(rule["verbs"]) for rule in rules for resource in rule["resources"]}
    assert {name for name in verbs if "delete" in verbs[name]} == set(map(plural, CHILD_KINDS))
    assert verbs["inferenceservices"] | verbs["pods"] == {"get", "list", "watch"}


def test_a_closed_network_can_name_its_registry_secrets_and_its_hub():
    values = "imagePullSecrets[0].name=own", "hubEndpoint=https://hub.example.com", "env[0].name=A,env[0].value=b"
    secrets = "serviceImagePullSecrets[0].name=one,serviceImagePullSecrets[1].name=two"
    pod = template("image.repository=r", secrets, *values)["Deployment"]["spec"]["template"]["spec"]
    env = {variable["name"]: variable["value"] for variable in pod["containers"][0]["env"]}
    assert pod["imagePullSecrets"] == [{"name": "own"}]
    assert (env[env_name("service_pull_secrets")], env["A"]) == ("one two", "b")
    assert env[env_name("hub_endpoint")] == "https://hub.example.com"
