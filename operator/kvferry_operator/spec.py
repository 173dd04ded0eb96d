"""The InferenceService resource: what users write, and what the operator reports back.

Stored objects must keep working, so a field is never renamed and a limit is only ever loosened. Engine settings and
replica counts have no default in the stored object, since leaving them out means something.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from kvferry_protocol.settings import ApiSettings, EngineSettings

GROUP = "serving.kvferry.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceService"
PLURAL = "inferenceservices"

Manifest = dict[str, Any]

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DnsName = Annotated[str, Field(max_length=253, pattern=rf"^{_LABEL}(\.{_LABEL})*$")]
Quantity = Annotated[
    int | str,
    WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            "pattern": r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$",
            "minimum": 0,
        }
    ),
]


def _rules(*rules: tuple[str, str]) -> ConfigDict:
    """CEL rules and their messages. The API server checks them, so a bad spec is refused without a webhook."""
    return ConfigDict(
        json_schema_extra={"x-kubernetes-validations": [{"rule": rule, "message": text} for rule, text in rules]}
    )


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, alias_generator=to_camel)


class Engine(EngineSettings):
    model_config = ConfigDict(alias_generator=to_camel)


class Api(ApiSettings):
    model_config = ConfigDict(alias_generator=to_camel)


class SecretRef(Part):
    name: DnsName = Field(description="The name of a Secret in the service's namespace.")


class TokenRef(SecretRef):
    key: str = Field("token", min_length=1, description="The key in that Secret.")


class Model(Part):
    model_config = _rules(
        ("!has(self.path) || has(self.volume)", "path is a folder inside volume, so volume must be set"),
        ("!has(self.revision) || !has(self.volume)", "revision applies to the hub, so it cannot go with volume"),
        ("!has(self.path) || !self.path.matches('(^|/)[.][.](/|$)')", "path must stay inside the volume"),
    )

    name: str = Field(
        min_length=1, max_length=256, description="A Hugging Face model id; with a volume, just the model's name."
    )
    revision: str | None = Field(None, min_length=1, description="The hub branch, tag or commit to load.")
    token_secret_ref: TokenRef | None = Field(None, description="A hub token, for gated and private models.")
    volume: dict[str, Any] | None = Field(
        None,
        min_length=1,
        max_length=1,
        description="A volume that holds the model, in place of the hub: one source as in a pod's volumes, such as "
        "{persistentVolumeClaim: {claimName: weights}}. It is mounted read-only in gateways and workers.",
    )
    path: str | None = Field(
        None, max_length=1024, description="The model's folder inside the volume. Default: its root."
    )


class Resources(Part):
    requests: dict[str, Quantity] = Field({}, description="What each pod is sure to get, as in a container.")
    limits: dict[str, Quantity] = Field({}, description="The most that each pod may use, as in a container.")


class Pods(Part):
    resources: Resources | None = Field(None, description="CPU and memory of each pod. Default: small requests.")


class Gateway(Pods):
    replicas: int = Field(2, ge=1, description="How many gateways.")


class Workers(Pods):
    model_config = _rules(
        (
            "!has(self.resources) || !has(self.resources.limits) "
            "|| !((has(self.gpuResource) ? self.gpuResource : 'nvidia.com/gpu') in self.resources.limits)",
            "ask for GPUs with gpus, not in resources.limits",
        )
    )

    replicas: int | None = Field(
        None, ge=0, description="How many workers. Default: one, or whatever else scales the role's Deployment."
    )
    gpus: int = Field(0, ge=0, le=1, description="GPUs for each worker.")
    gpu_resource: str = Field(
        "nvidia.com/gpu", min_length=1, max_length=317, description="The name under which nodes offer GPUs."
    )
    engine: Engine = Field(Engine(), description="Settings for this role, which win over spec.engine.")


class Ingress(Part):
    host: DnsName = Field(description="The host name at which clients reach the service.")
    class_name: DnsName | None = Field(None, description="The IngressClass. Default: the cluster's default.")
    tls_secret_ref: SecretRef | None = Field(None, description="A TLS certificate for the host.")
    annotations: dict[str, str] = Field({}, description="Annotations for the Ingress, which win over the operator's.")


class NetworkPolicy(Part):
    enabled: bool = Field(True, description="Let only this service's pods reach its workers and its Redis.")


class Spec(Part):
    model_config = _rules(
        (
            "!has(self.decode) || !has(self.decode.replicas) || self.decode.replicas > 0",
            "decode.replicas must be at least 1, since only decode workers answer requests",
        )
    )

    model: Model = Field(description="The model to serve.")
    engine: Engine = Field(Engine(), description="How workers of both roles run the model.")
    api: Api = Field(Api(), description="How the gateways present the model.")
    prefill: Workers = Field(Workers(), description="The workers that compute prompts. With none, decode does so.")
    decode: Workers = Field(Workers(), description="The workers that generate tokens.")
    gateway: Gateway = Field(Gateway(), description="The pods that serve the API and route requests.")
    redis: Pods = Field(Pods(), description="The Redis in which workers publish the pages they hold.")
    ingress: Ingress | None = Field(None, description="An Ingress for the API. Default: only a Service.")
    network_policy: NetworkPolicy = Field(NetworkPolicy(), description="Who may connect to the pods.")
    image: str | None = Field(None, min_length=1, description="The kvferry image. Default: the operator's.")
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = Field(
        None, description="When nodes pull the image. Default: as for the operator."
    )
    image_pull_secrets: list[SecretRef] = Field([], description="Credentials for the image's registry.")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least level to log.")


class Report(Part):
    model_config = ConfigDict(validate_by_name=True)


class Condition(Report):
    type: str = Field(description="Ready: all runs as the spec says. Available: requests can be answered.")
    status: Literal["True", "False"] = Field(description="Whether the condition holds.")
    reason: str = Field(description="The cause, in one word.")
    message: str = Field(description="The cause, in full.")
    observed_generation: int = Field(description="The generation of the spec that the condition is about.")
    last_transition_time: str = Field(description="When the status last changed.")


class Replicas(Report):
    replicas: int = Field(description="How many pods are wanted.")
    ready_replicas: int = Field(description="How many are ready.")


class Status(Report):
    observed_generation: int | None = Field(None, description="The generation of the spec last acted on.")
    conditions: list[Condition] = Field(
        [],
        description="The state of the service.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    url: str | None = Field(None, description="Where clients reach the service.")
    api_key_secret: str | None = Field(None, description="The Secret whose api-key entry clients must present.")
    gateway: Replicas | None = Field(None, description="The gateway pods.")
    prefill: Replicas | None = Field(None, description="The prefill pods.")
    decode: Replicas | None = Field(None, description="The decode pods.")
    redis: Replicas | None = Field(None, description="The Redis pod.")
