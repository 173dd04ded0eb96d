"""Every setting, declared once.

A field `max_model_len` is the flag `--max-model-len`, the variable `KVFERRY_MAX_MODEL_LEN` and, if it belongs to
`EngineSettings` or `ApiSettings`, the field `maxModelLen` of an InferenceService. Its description is the help text of
all three.
"""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, StringConstraints

from kvferry_protocol.sizes import parse_size

Role = Literal["prefill", "decode"]


def _parse_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _strip(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _choice(value: object) -> object:
    """A choice in any case, or by vLLM's other name for it."""
    if not isinstance(value, str):
        return value
    name = value.strip().lower()
    return {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}.get(name, name)


Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_parse_json)]
Secret = Annotated[SecretStr, BeforeValidator(_strip), Field(min_length=1)]


def env_name(field: str) -> str:
    return f"KVFERRY_{field.upper()}"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, hide_input_in_errors=True)


class ModelSettings(Settings):
    """Which model to serve."""

    model: str = Field(min_length=1, description="A Hugging Face model id, or a folder that holds a model.")
    revision: str | None = Field(None, description="The hub branch, tag or commit to load.")


class EngineSettings(Settings):
    """How one worker runs the model."""

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where to run; auto takes a GPU if it can.")
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_choice)] = Field(
        "auto", description="Type of the weights and the KV cache; auto is the checkpoint's 16-bit type, or bfloat16."
    )
    quantization: Annotated[Literal["fp8", "int8", "int4"], BeforeValidator(_choice)] | None = Field(
        None, description="Quantize a 16-bit checkpoint while loading it. A quantized one loads by its own config."
    )
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], BeforeValidator(_choice)] = Field(
        "auto", description="Type of the KV cache; auto is that of the weights, and fp8 takes half of a 16-bit one."
    )
    tensor_parallel_size: int = Field(1, ge=1, le=64, description="How many devices one worker divides the model over.")
    enable_dp_attention: bool = Field(
        False, description="With latent attention, let each device attend for its own requests and hold their KV."
    )
    load_format: Literal["auto", "dummy"] = Field(
        "auto", description="auto reads safetensors weights; dummy makes random ones, for benchmarks."
    )
    hf_overrides: JsonObject = Field({}, description="A JSON object that replaces fields of the model's config.json.")
    max_model_len: int | None = Field(
        None, ge=2, description="Most tokens of prompt and answer together. Default: the model's limit, or what fits."
    )
    max_num_batched_tokens: int | None = Field(
        None, ge=1, description="Most tokens computed in one step. Default: by device and role."
    )
    max_num_seqs: int | None = Field(None, ge=1, description="Most requests running at once. Default: by device.")
    max_queued_requests: int | None = Field(
        None, ge=1, description="Most requests waiting on one worker; more get 429. Default: 512, or 8 for each seat."
    )
    max_queued_tokens: int | None = Field(
        None,
        ge=1,
        description="Most prompt tokens waiting on one worker; more get 429. Default: 1,048,576, or 1,024 full steps.",
    )
    page_size: Annotated[Literal[16, 32, 64, 128], BeforeValidator(_parse_json)] = Field(
        16, description="Tokens in one page of KV cache."
    )
    kv_cache_size: Size | None = Field(
        None, description="KV cache on the device, per worker, such as 4GiB. Default: from the memory available."
    )
    host_cache_size: Size | None = Field(
        None, description="Host memory per worker for evicted and travelling pages. Default: from the memory available."
    )
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="Share of a GPU's memory that the workers on it use in all."
    )
    enforce_eager: bool = Field(False, description="Run every operation on its own, without CUDA graphs or recording.")
    speculation: Literal["auto", "off"] = Field(
        "auto", description="Check guessed tokens in the same step while that is faster. Answers stay the same."
    )
    enable_return_dsa_topk_indices: bool = Field(
        False, description="Let requests ask for the positions that sparse attention chose for each token."
    )
    enable_return_routed_experts: bool = Field(
        False, description="Let requests ask for the experts that each token was routed to."
    )


class ApiSettings(Settings):
    """How the gateway presents the model."""

    served_model_name: str | None = Field(None, description="The model's name in the API. Default: the model as given.")
    chat_template: Annotated[str, StringConstraints(strip_whitespace=False)] | None = Field(
        None, description="A Jinja chat template, or a file that holds one. Default: the model's own."
    )
    tool_call_parser: Annotated[
        Literal["auto", "hermes", "llama3_json", "mistral", "deepseek_v3", "deepseek_v31", "deepseek_v32", "openai"],
        BeforeValidator(_choice),
    ] = Field("auto", description="The format of the model's tool calls; auto tells it from the model.")
    reasoning_parser: Annotated[
        Literal["auto", "none", "deepseek_r1", "qwen3", "mistral", "openai_gptoss"], BeforeValidator(_choice)
    ] = Field("auto", description="The format of the model's reasoning; auto tells it from the model.")
    disaggregate: Literal["auto", "always", "never"] = Field(
        "auto", description="When a prefill worker computes the prompt; auto does so where it pays."
    )
    routing_policy: Literal["cache-aware", "round-robin"] = Field(
        "cache-aware", description="How workers are chosen; round-robin is a baseline that never fetches from a peer."
    )
    restart_timeout: float = Field(
        120, ge=0, allow_inf_nan=False, description="Seconds that requests wait for a decode worker once all are lost."
    )


class ProcessSettings(ModelSettings):
    """What every process of a fleet is told."""

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    redis_url: Secret | None = Field(None, description="The Redis in which workers publish the pages they hold.")
    fleet_secret: Secret = Field(description="The secret that the gateways and workers of one service share.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_choice)] = Field(
        "info", description="The least level to log."
    )


class DiskSettings(Settings):
    """Where a worker keeps pages across restarts."""

    disk_cache_dir: str | None = Field(
        None, min_length=1, description="A folder for the disk tier of the KV cache, which workers may share."
    )
    disk_cache_size: Size | None = Field(
        None, description="Disk per worker for that tier. Default: half of its share of the free space, up to 64GiB."
    )


class WorkerSettings(EngineSettings, DiskSettings, ProcessSettings):
    port: int = Field(8100, ge=0, le=65535, description="The port for gateways and other workers.")
    local_workers: int = Field(1, ge=1, description="How many workers divide this machine's memory.")
    device_workers: int = Field(1, ge=1, description="How many workers divide this worker's GPU.")
    core_table: str | None = Field(None, description="A file through which workers on one machine share its cores.")


class GatewaySettings(ApiSettings, ProcessSettings):
    port: int = Field(8000, ge=0, le=65535, description="The port of the API.")
    workers: list[str] = Field(
        min_length=1, description="HOST:PORT of workers (repeatable). Every address that HOST resolves to is one."
    )
    api_key: list[Secret] = Field([], description="A key that clients must present (repeatable).")
    api_key_file: list[str] = Field(
        [], description="A file of such keys, separated by whitespace, reloaded when it changes (repeatable)."
    )
    tenants_file: str | None = Field(
        None, min_length=1, description="A YAML or JSON file of named tenants and their keys, reloaded when it changes."
    )
    wake_timeout: float = Field(
        0, ge=0, allow_inf_nan=False, description="Seconds that a new request waits for a decode worker to be started."
    )
    disable_auth: bool = Field(False, description="Serve without a key even on an address that others can reach.")
