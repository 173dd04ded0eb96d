"""The InferenceService resource: what users write.

Stored objects must keep working, so a field is never renamed and a limit is only ever loosened. The API server writes
a field's default into the object, unless the field is marked `_UNSTORED` because leaving it out means something.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from kvferry_protocol.settings import ApiSettings, EngineSettings, Role, Size

GROUP = "serving.kvferry.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceService"
PLURAL = "inferenceservices"

Manifest = dict[str, Any]

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DnsName = Annotated[str, Field(max_length=253, pattern=rf"^{_LABEL}(\.{_LABEL})*$")]
Hostname = Annotated[str, Field(max_length=253, pattern=rf"^(\*\.)?{_LABEL}(\.{_LABEL})*$")]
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
VolumeSource = Annotated[dict[str, Any], Field(min_length=1, max_length=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

NO_STORED_DEFAULT = "x-no-stored-default"
_UNSTORED: Manifest = {NO_STORED_DEFAULT: True}


def _rules(*rules: tuple[str, str]) -> ConfigDict:
    """CEL rules and their messages. The API server checks them, so a bad spec is refused without a webhook."""
    return ConfigDict(
        json_schema_extra={"x-kubernetes-validations": [{"rule": rule, "message": text} for rule, text in rules]}
    )


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, alias_generator=to_camel)


class Engine(EngineSettings):
    # A role's stored default would hide the shared setting.
    model_config = ConfigDict(alias_generator=to_camel, json_schema_extra=_UNSTORED)


class Api(ApiSettings):
    model_config = ConfigDict(alias_generator=to_camel, json_schema_extra=_UNSTORED)


class SecretRef(Part):
    name: DnsName = Field(description="The name of a Secret in the service's namespace.")


class TokenRef(SecretRef):
    key: str = Field("token", min_length=1, description="The key in that Secret.")


class UrlRef(SecretRef):
    key: str = Field("url", min_length=1, description="The key in that Secret.")


class TenantsRef(SecretRef):
    key: str = Field("tenants.yaml", min_length=1, description="The key in that Secret.")


class Model(Part):
    model_config = _rules(
        ("!has(self.path) || has(self.volume)", "path is a folder inside volume, so volume must be set"),
        ("!has(self.revision) || !has(self.volume)", "revision applies to the hub, so it cannot go with volume"),
        ("!has(self.path) || !self.path.matches('(^|/)[.][.](/|$)')", "path must stay inside the volume"),
        ("!has(self.cache) || !has(self.volume)", "cache holds hub downloads, so it cannot go with volume"),
    )

    name: str = Field(
        min_length=1, max_length=256, description="A Hugging Face model id; with a volume, just the model's name."
    )
    revision: str | None = Field(None, min_length=1, description="The hub branch, tag or commit to load.")
    token_secret_ref: TokenRef | None = Field(None, description="A hub token, for gated and private models.")
    cache: VolumeSource | None = Field(
        None,
        description="A writable volume into which one pod downloads the model for all: one source as in a pod's "
        "volumes, such as {persistentVolumeClaim: {claimName: hub-cache}}. Default: each pod downloads its own copy.",
    )
    volume: VolumeSource | None = Field(
        None,
        description="A volume that holds the model, in place of the hub: one source as in a pod's volumes, such as "
        "{persistentVolumeClaim: {claimName: weights}}. It is mounted read-only in gateways and workers.",
    )
    path: str | None = Field(
        None, max_length=1024, description="The model's folder inside the volume. Default: its root."
    )


class Resources(Part):
    requests: dict[str, Quantity] = Field({}, description="What each pod is sure to get, as in a container.")
    limits: dict[str, Quantity] = Field({}, description="The most that each pod may use, as in a container.")


class PodMetadata(Part):
    labels: dict[str, str] = Field({}, description="More labels. Those that the operator sets cannot be changed.")
    annotations: dict[str, str] = Field({}, description="More annotations.")


class PodTemplate(Part):
    metadata: PodMetadata = Field(PodMetadata(), description="The pods' labels and annotations.")
    spec: dict[str, Any] = Field(
        {},
        description="Any fields of a pod's spec, merged as by kubectl patch: containers, env and volumes merge by "
        "name. The container is named after its component: gateway, prefill, decode or redis.",
    )


class Pods(Part):
    resources: Resources | None = Field(None, description="CPU and memory of each pod. Default: small requests.")
    pod_template: PodTemplate | None = Field(None, description="An overlay on the pods, for all that has no field.")


class Redis(Pods):
    model_config = _rules(
        (
            "!has(self.urlSecretRef) || !(has(self.resources) || has(self.podTemplate))",
            "urlSecretRef names an outside Redis, so resources and podTemplate have no pod to apply to",
        )
    )

    url_secret_ref: UrlRef | None = Field(
        None, description="The redis:// or rediss:// URL of an outside Redis. Default: the operator runs one."
    )


class Gateway(Pods):
    replicas: int = Field(2, ge=1, description="How many gateways.")


class DiskCache(Part):
    size: Size = Field(description="Disk for each worker, such as 100Gi.")
    volume: VolumeSource | None = Field(
        None,
        description="Where the pages are kept: one source as in a pod's volumes. With a persistent one they outlive "
        "the pod. Default: an emptyDir.",
    )


class Workers(Pods):
    model_config = _rules(
        (
            "!has(self.resources) || !has(self.resources.limits) "
            "|| !((has(self.gpuResource) ? self.gpuResource : 'nvidia.com/gpu') in self.resources.limits)",
            "ask for GPUs with gpus, not in resources.limits",
        ),
        ("!has(self.replicas) || !has(self.maxReplicas)", "set replicas for a fixed count or maxReplicas, not both"),
        ("!has(self.minReplicas) || has(self.maxReplicas)", "minReplicas needs maxReplicas"),
        (
            "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
            "minReplicas must not exceed maxReplicas",
        ),
    )

    replicas: int | None = Field(
        None, ge=0, description="How many workers. Default: one, or whatever else scales the role's Deployment."
    )
    min_replicas: int = Field(
        1,
        ge=0,
        description="The fewest workers that the autoscaler keeps; 0 scales to zero.",
        json_schema_extra=_UNSTORED,
    )
    max_replicas: int | None = Field(
        None, ge=1, description="The most workers that the autoscaler starts. Setting it turns the autoscaler on."
    )
    gpus: int | None = Field(
        None,
        ge=0,
        le=64,
        description="GPUs for each worker: none, or one for each rank. Default: engine.tensorParallelSize if that is "
        "set and engine.device is not cpu, and otherwise 0.",
    )
    gpu_resource: str = Field(
        "nvidia.com/gpu",
        min_length=1,
        max_length=317,
        description="The name under which nodes offer GPUs, such as amd.com/gpu.",
    )
    engine: Engine = Field(Engine(), description="Settings for this role, which win over spec.engine.")
    disk_cache: DiskCache | None = Field(None, description="A tier of KV cache on disk, below host memory.")


class Autoscaling(Part):
    # The CRD is upgraded first, and the operator that is still running refuses a field that it does not know.
    model_config = ConfigDict(json_schema_extra=_UNSTORED)

    first_token_seconds: Seconds = Field(2, description="The target for the time to an answer's first token.")
    inter_token_seconds: Seconds = Field(0.1, description="The target for the time between its tokens.")
    idle_seconds: Seconds = Field(900, description="How long without a request before a role scales to zero.")
    wake_seconds: Seconds | None = Field(
        None,
        description="How long a request waits for a decode worker to start. Default: 600, or api.restartTimeout if "
        "that is set and decode.minReplicas is not 0.",
    )
    startup_seconds: Seconds | None = Field(
        None, description="How long a new worker takes to become ready. Default: as measured."
    )


class Rdma(Part):
    resource: str = Field(
        pattern=r"^[-a-z0-9.]+/[-\w.]+$",
        max_length=317,
        description="The name under which nodes offer RDMA devices, such as rdma/hca_shared_devices_a.",
    )
    count: int = Field(1, ge=1, description="How many of them each worker asks for.")


class Ingress(Part):
    host: DnsName = Field(description="The host name at which clients reach the service.")
    class_name: DnsName | None = Field(None, description="The IngressClass. Default: the cluster's default.")
    tls_secret_ref: SecretRef | None = Field(None, description="A TLS certificate for the host.")
    annotations: dict[str, str] = Field({}, description="Annotations for the Ingress, which win over the operator's.")


class ParentRef(Part):
    name: DnsName = Field(description="The name of a Gateway.")
    namespace: DnsName | None = Field(None, description="Its namespace. Default: the service's.")
    section_name: DnsName | None = Field(None, description="One of its listeners. Default: all that admit the route.")
    port: int | None = Field(None, ge=1, le=65535, description="The port of the listeners to attach to.")


class HttpRoute(Part):
    parent_refs: list[ParentRef] = Field(min_length=1, max_length=32, description="The Gateways to attach to.")
    hostnames: list[Hostname] = Field(
        [], max_length=16, description="The host names at which clients reach the service. Default: the listeners'."
    )
    scheme: Literal["http", "https"] = Field("http", description="What the listeners speak, for status.url.")
    timeout_seconds: int = Field(
        3600, ge=0, le=99999, description="The longest that an answer may take; 0 leaves it to the Gateway."
    )
    annotations: dict[str, str] = Field({}, description="Annotations for the HTTPRoute.")


class NetworkPolicy(Part):
    enabled: bool = Field(True, description="Let only this service's pods reach its workers and its Redis.")


def _gpus_match_ranks(role: Role) -> tuple[str, str]:
    shared = "has(self.engine) && has(self.engine.tensorParallelSize) ? self.engine.tensorParallelSize : 1"
    own = f"self.{role}.engine"
    ranks = f"has({own}) && has({own}.tensorParallelSize) ? {own}.tensorParallelSize : ({shared})"
    return (
        f"!has(self.{role}) || !has(self.{role}.gpus) || self.{role}.gpus in [0, {ranks}]",
        f"{role}.gpus must be 0 or the role's engine.tensorParallelSize, which is 1 unless set; "
        "leave gpus out to get one for each rank",
    )


class Spec(Part):
    model_config = _rules(_gpus_match_ranks("prefill"), _gpus_match_ranks("decode"))

    model: Model = Field(description="The model to serve.")
    engine: Engine = Field(Engine(), description="How workers of both roles run the model.")
    api: Api = Field(Api(), description="How the gateways present the model.")
    prefill: Workers = Field(Workers(), description="The workers that compute prompts. With none, decode does so.")
    decode: Workers = Field(Workers(), description="The workers that generate tokens.")
    gateway: Gateway = Field(Gateway(), description="The pods that serve the API and route requests.")
    autoscaling: Autoscaling = Field(Autoscaling(), description="The targets for roles that set maxReplicas.")
    rdma: Rdma | None = Field(
        None,
        description="Carry KV over RDMA. Workers then get the IPC_LOCK capability, which only the privileged Pod "
        "Security level allows. Default: TCP.",
    )
    redis: Redis = Field(Redis(), description="The Redis in which workers publish the pages they hold.")
    ingress: Ingress | None = Field(None, description="An Ingress for the API. Default: only a Service.")
    http_route: HttpRoute | None = Field(None, description="A Gateway API HTTPRoute for the API.")
    tenants_secret_ref: TenantsRef | None = Field(
        None, description="A file of named tenants and their keys. Default: one key, generated into NAME-keys."
    )
    network_policy: NetworkPolicy = Field(NetworkPolicy(), description="Who may connect to the pods.")
    image: str | None = Field(None, min_length=1, description="The kvferry image. Default: the operator's.")
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = Field(
        None, description="When nodes pull the image. Default: as for the operator."
    )
    image_pull_secrets: list[SecretRef] = Field([], description="Credentials for the image's registry.")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least level to log.")

    def engine_of(self, role: Role) -> Engine:
        """The role's settings over the shared ones. Only those that either names count as set."""
        own: Engine = getattr(self, role).engine
        return self.engine.model_copy(update={name: getattr(own, name) for name in own.model_fields_set})

    def gpus_of(self, role: Role) -> int:
        workers: Workers = getattr(self, role)
        if workers.gpus is not None:
            return workers.gpus
        engine = self.engine_of(role)
        asked = "tensor_parallel_size" in engine.model_fields_set and engine.device != "cpu"
        return engine.tensor_parallel_size if asked else 0
