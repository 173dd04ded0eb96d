import json
import re

import pytest
from pydantic.alias_generators import to_camel

from kvferry_operator import crd
from kvferry_protocol.settings import ApiSettings, EngineSettings
from tests.operator.kube import CHECKOUT, Refused, eventually, service
from tests.operator.test_render import children

SCHEMA = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]


@pytest.mark.parametrize("folder", ["crds", "charts/kvferry/crds"])
def test_the_committed_crd_is_the_generated_one(folder):
    assert (CHECKOUT / folder / "inferenceservices.yaml").read_text() == crd.as_yaml(), "run crds/generate"


def test_every_engine_and_api_setting_is_a_field():
    spec = SCHEMA["properties"]["spec"]["properties"]
    for part in (spec, spec["prefill"]["properties"], spec["decode"]["properties"]):
        assert list(part["engine"]["properties"]) == [to_camel(name) for name in EngineSettings.model_fields]
    assert list(spec["api"]["properties"]) == [to_camel(name) for name in ApiSettings.model_fields]


def undocumented(schema):
    for name, part in schema.get("items", schema).get("properties", {}).items():
        if not part.get("description"):
            yield name
        yield from undocumented(part)


def test_every_field_is_documented():
    assert not list(undocumented(SCHEMA))


def dry_run(kube, items):
    listed = {"apiVersion": "v1", "kind": "List", "items": items}
    return kube("create", "--dry-run=server", "--validate=strict", "-f-", stdin=json.dumps(listed)).splitlines()


def built_in(made):
    """The children but for HTTPRoutes, whose CRD is not installed, with a pod for each Deployment."""
    items = []
    for child in made.values():
        metadata = {"name": child["metadata"]["name"]}
        if child["kind"] != "HTTPRoute":
            items.append(child | {"metadata": metadata})
        if child["kind"] == "Deployment":
            template = child["spec"]["template"]
            items.append(template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | metadata})
    return items


def test_the_api_server_accepts_every_example_and_its_children_and_only_rdma_is_not_restricted(kube):
    eventually(lambda: kube.get("serviceaccount/default"))
    examples = json.loads(kube("apply", "--dry-run=server", "-ojson", "-f", CHECKOUT / "examples"))["items"]
    assert len(examples) == len(list((CHECKOUT / "examples").glob("*.yaml")))
    outside = service(tenantsSecretRef={"name": "tenants"}, redis={"urlSecretRef": {"name": "redis"}})
    specs = [example["spec"] for example in (*examples, outside)]
    items = [item for spec in specs if "rdma" not in spec for item in built_in(children(**spec))]
    distinct = list({json.dumps(item): item for item in items}.values())
    assert len(dry_run(kube, distinct)) == len(distinct)

    (rdma,) = (built_in(children(**spec)) for spec in specs if "rdma" in spec)
    with pytest.raises(Refused, match=r"violates PodSecurity.*IPC_LOCK") as refusal:
        dry_run(kube, rdma)
    assert re.findall(r'pods "(.*)" is forbidden', str(refusal.value)) == ["smol-prefill", "smol-decode"]
    kube("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=privileged", "--overwrite")
    assert len(dry_run(kube, rdma)) == len(rdma)


def test_the_api_server_fills_in_defaults_but_none_that_would_look_like_a_choice(control_plane):
    resource = service(engine={}, api={}, decode={"engine": {}, "maxReplicas": 2})
    spec = json.loads(control_plane.apply(resource, "--dry-run=server", "-ojson"))["spec"]
    assert (spec["gateway"], spec["networkPolicy"]) == ({"replicas": 2}, {"enabled": True})
    assert spec["engine"] == spec["api"] == spec["decode"]["engine"] == {}
    assert spec["prefill"] == {"gpuResource": "nvidia.com/gpu"}


def test_the_scale_subresource_sets_decode_replicas_and_has_a_selector(kube):
    kube.apply(service(decode={"replicas": 1}))
    kube.patch("kvf/smol", {"status": {"selector": "a=b"}}, "--subresource=status")
    kube("scale", "kvf/smol", "--replicas=0")
    assert kube.get("kvf/smol")["spec"]["decode"]["replicas"] == 0
    assert json.loads(kube("get", "kvf/smol", "--subresource=scale", "-ojson"))["status"]["selector"]


def test_the_api_server_accepts_sizes_and_names_as_people_write_them(control_plane):
    resource = service(
        "a" * 55,
        engine={"kvCacheSize": "4GiB", "hostCacheSize": 4096, "hfOverrides": {"rope": {"factor": 2.0}}},
        prefill={"replicas": 0, "engine": {"kvCacheSize": "1.5 gb"}},
        decode={"resources": {"requests": {"cpu": "0.5"}, "limits": {"cpu": 2, "memory": "4Gi"}}},
    )
    assert "created" in control_plane.apply(resource, "--dry-run=server")


def test_the_api_server_accepts_gpus_that_are_none_or_one_for_each_rank(control_plane):
    for prefill in ({"gpus": 0}, {"gpus": 8}):
        decode = {"gpus": 2, "engine": {"tensorParallelSize": 2}}
        resource = service(engine={"tensorParallelSize": 8}, prefill=prefill, decode=decode)
        assert "created" in control_plane.apply(resource, "--dry-run=server")


@pytest.mark.parametrize(
    ("resource", "named"),
    [
        (service(model={}), "spec.model.name"),
        (service(engine={"dtype": "int3"}), "spec.engine.dtype"),
        (service(engine={"maxModelLength": 9}), "spec.engine.maxModelLength"),
        (service(engine={"kvCacheSize": "lots"}), "spec.engine.kvCacheSize"),
        (service(engine={"kvCacheSize": 0}), "spec.engine.kvCacheSize"),
        (service(engine={"gpuMemoryUtilization": 0}), "spec.engine.gpuMemoryUtilization"),
        (service(prefill={"replicas": -1}), "spec.prefill.replicas"),
        (service(decode={"replicas": 1, "maxReplicas": 2}), "spec.decode.*replicas.*maxReplicas, not both"),
        (service(prefill={"minReplicas": 3, "maxReplicas": 2}), "spec.prefill.*minReplicas must not exceed"),
        (service(prefill={"minReplicas": 0}), "spec.prefill.*minReplicas needs maxReplicas"),
        (service(autoscaling={"firstTokenSeconds": 0}), "spec.autoscaling.firstTokenSeconds"),
        (service(decode={"diskCache": {"size": "big"}}), "spec.decode.diskCache.size"),
        (service(decode={"podTemplate": {"nodeSelector": {}}}), "spec.decode.podTemplate.nodeSelector"),
        (service(rdma={"resource": "infiniband"}), "spec.rdma.resource"),
        (service(httpRoute={"parentRefs": []}), "spec.httpRoute.parentRefs"),
        (service(redis={"urlSecretRef": {"name": "r"}, "resources": {}}), "spec.redis.*urlSecretRef"),
        (service(model={"name": "m", "volume": {"emptyDir": {}}, "cache": {"emptyDir": {}}}), "cache holds hub"),
        (service(decode={"resources": {"limits": {"memory": "4 gigs"}}}), "spec.decode.resources.limits.memory"),
        (service(decode={"resources": {"limits": {"nvidia.com/gpu": 1}}}), "ask for GPUs with gpus"),
        (service(decode={"gpus": 2}), "decode.gpus must be 0 or.*tensorParallelSize"),
        (service(engine={"tensorParallelSize": 2}, prefill={"gpus": 1}), "prefill.gpus must be"),
        (
            service(engine={"tensorParallelSize": 2}, decode={"gpus": 2, "engine": {"tensorParallelSize": 4}}),
            "decode.gpus must be",
        ),
        (service(ingress={"host": "https://llm.example.com"}), "spec.ingress.host"),
        (service(model={"name": "m", "path": "a"}), "volume must be set"),
        (service(model={"name": "m", "volume": {"emptyDir": {}}, "path": "a/../.."}), "inside the volume"),
        (service(model={"name": "m", "volume": {"emptyDir": {}}, "revision": "v2"}), "revision applies to the hub"),
        (service("llama-3.1"), "metadata.name"),
        (service("a" * 56), "metadata.name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_api_server_refuses_a_bad_spec_and_names_the_field(control_plane, resource, named):
    with pytest.raises(Refused, match=named):
        control_plane.apply(resource, "--dry-run=server")
