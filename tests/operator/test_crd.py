import pytest
from pydantic.alias_generators import to_camel

from kvferry_operator import crd
from kvferry_protocol.settings import ApiSettings, EngineSettings
from tests.operator.kube import CHECKOUT, Refused, service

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


def test_the_api_server_accepts_every_example(control_plane):
    accepted = control_plane("apply", "--dry-run=server", "-f", CHECKOUT / "examples")
    assert len(accepted.splitlines()) == len(list((CHECKOUT / "examples").glob("*.yaml")))


def test_the_api_server_accepts_sizes_and_names_as_people_write_them(control_plane):
    resource = service(
        "a" * 55,
        engine={"kvCacheSize": "4GiB", "hostCacheSize": 4096, "hfOverrides": {"rope": {"factor": 2.0}}},
        prefill={"replicas": 0, "engine": {"kvCacheSize": "1.5 gb"}},
        decode={"resources": {"requests": {"cpu": "0.5"}, "limits": {"cpu": 2, "memory": "4Gi"}}},
    )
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
        (service(decode={"replicas": 0}), "decode.replicas"),
        (service(decode={"resources": {"limits": {"memory": "4 gigs"}}}), "spec.decode.resources.limits.memory"),
        (service(decode={"resources": {"limits": {"nvidia.com/gpu": 1}}}), "ask for GPUs with gpus"),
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
