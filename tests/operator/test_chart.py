from importlib import metadata

import pytest
import yaml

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
    assert set(manifests) == {"ServiceAccount", "Role", "RoleBinding", "Deployment"}
    assert manifests["Role"]["metadata"]["namespace"] == manifests["RoleBinding"]["metadata"]["namespace"] == "team"


def test_the_operators_pod_is_admitted_at_the_restricted_level(control_plane):
    assert len(eventually(lambda: control_plane.children("kvferry", "pods"))) == 1
