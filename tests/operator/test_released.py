"""What release 0.1.0 stored stays valid, and means the same."""

import json
import re
from pathlib import Path

import yaml

from tests.operator.test_crd import SCHEMA
from tests.operator.test_render import children

RELEASED = Path(__file__).parent / "released"
RULES = "x-kubernetes-validations"


def is_new(old, names):
    if not names or "properties" not in old:  # what follows a plain value is a method
        return False
    return names[0] not in old["properties"] or is_new(old["properties"][names[0]], names[1:])


def tightened(old, new, path="spec"):
    for keyword in new.keys() - {"description", "default", "properties", RULES}:
        if keyword in ("items", "additionalProperties"):
            yield from tightened(old[keyword], new[keyword], path)
        elif keyword == "enum":
            yield from (f"{path}: {value}" for value in old[keyword] if value not in new[keyword])
        elif keyword == "maximum" and keyword in old and new[keyword] >= old[keyword]:
            continue
        elif new[keyword] != old.get(keyword):
            yield f"{path}: {keyword}"
    for rule in new.get(RULES, []):
        # A new rule must be about a new field, which no stored object has.
        named = re.findall(r"self\.([\w.]+)", rule["rule"])
        if rule not in old.get(RULES, []) and not any(is_new(old, each.split(".")) for each in named):
            yield f"{path}: {rule['rule']}"
    for name, part in old.get("properties", {}).items():
        yield from tightened(part, new["properties"][name], f"{path}.{name}")


def lost(old, new, path):
    """The places at which `new` no longer says what `old` did."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from lost(value, new.get(key), f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and all("name" in entry for entry in old + new):
        yield from lost(*({entry["name"]: entry for entry in entries} for entries in (old, new)), path)
    elif old != new:
        yield path


def test_no_released_field_is_gone_or_more_limited():
    assert not list(tightened(json.loads((RELEASED / "schema.json").read_text()), SCHEMA["properties"]["spec"]))


def unknown_defaults(old, new, path="spec"):
    for name, part in new.get("properties", {}).items():
        if name in old["properties"]:
            yield from unknown_defaults(old["properties"][name], part, f"{path}.{name}")
        elif "default" in part:
            yield f"{path}.{name}"


def test_the_crd_fills_in_no_field_that_the_released_operator_would_refuse():
    released = json.loads((RELEASED / "schema.json").read_text())
    assert not list(unknown_defaults(released, SCHEMA["properties"]["spec"]))


def test_a_released_object_has_the_same_children_once_the_api_server_has_filled_in_defaults(control_plane):
    resource = yaml.safe_load((RELEASED / "service.yaml").read_text())
    stored = json.loads(control_plane.apply(resource, "--dry-run=server", "-ojson"))
    secrets = dict.fromkeys(["api-key", "operator-key", "fleet-secret", "redis-password"], "bWluZQ==")
    made = children(secrets, **stored["spec"])
    assert made == children(secrets, **resource["spec"])
    released = json.loads((RELEASED / "children.json").read_text())
    changes = {
        path
        for child in released
        for name in [f"{child['kind']}/{child['metadata']['name']}"]
        for path in lost(child, made[name], name)
    }
    # Keys are now a mounted file, and a gateway is ready without workers.
    assert {path.removeprefix("Deployment/smol-gateway.spec.template.") for path in changes} == {
        "metadata.annotations.serving.kvferry.dev/credentials",
        "spec.containers.gateway.args",
        "spec.containers.gateway.env.KVFERRY_API_KEY",
        "spec.containers.gateway.startupProbe.httpGet.path",
    }
    assert "replicas" not in made["Deployment/smol-prefill"]["spec"]
