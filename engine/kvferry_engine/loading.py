"""Loads a model, sizes its caches and warms it up: everything between a worker's settings and its first step."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kvferry_engine.cache.arena import Arena
from kvferry_engine.cache.layout import Layout
from kvferry_engine.captures import shapes
from kvferry_engine.captures.recorder import Recorder
from kvferry_engine.memory import measure_memory
from kvferry_engine.models.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from kvferry_engine.models.families import build_model, parse_config, read_config, row_values
from kvferry_engine.models.quantized.schemes import choose_scheme, config_beside
from kvferry_engine.models.rope import fix_rope
from kvferry_engine.models.weights import Weights
from kvferry_engine.passes import Passes
from kvferry_engine.runner import Pace, Runner
from kvferry_engine.scheduler import SHORT_EXTENSION, STEPS_IN_FLIGHT
from kvferry_engine.sizing import Sizes, StepLimits, describe_capacity, describe_weights, size_caches
from kvferry_kernels.backends import load_kernels
from kvferry_kernels.devices import Device, open_device
from kvferry_kernels.interface import Kernels
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import log
from kvferry_protocol.messages import CaptureKind
from kvferry_protocol.model_files import model_folder, text_digest
from kvferry_protocol.settings import Role, WorkerSettings

LAYOUT_VERSION = 1  # raise it whenever the same settings would put different bytes in a block


@dataclass(frozen=True, slots=True)
class Policy:
    """What tells one role from the other."""

    role: Role
    on_cpu: StepLimits
    on_gpu: StepLimits


@dataclass(frozen=True, slots=True)
class Loaded:
    device: Device
    kernels: Kernels[Any]
    arena: Arena
    runner: Runner
    pace: Pace
    limits: StepLimits
    sizes: Sizes
    fingerprint: str
    vocab_size: int
    folder: Path
    capturable: list[CaptureKind]  # the kinds that the model has
    captures: list[shapes.Capture]  # those of them that are enabled
    capture_rows: int  # in one step
    weight_bytes: int

    @property
    def text_digest(self) -> str:
        return text_digest(self.folder)


def load(settings: WorkerSettings, policy: Policy, kernels: Kernels[Any] | None = None) -> Loaded:
    """`kernels`, if given, replace the device's own and decide the dtype."""
    device = open_device(settings.device)
    # The config comes first, so that a model that is not supported is refused before its weights are downloaded.
    folder = model_folder(settings, weights=False)
    fields = read_config(folder, settings.hf_overrides)
    config = parse_config(fields)
    fields |= fix_rope(config, settings.max_model_len)
    scheme = choose_scheme(fields, settings.quantization)
    checkpoint: Checkpoint = (
        DummyCheckpoint()
        if settings.load_format == "dummy"
        else SafetensorsCheckpoint(model_folder(settings, weights=True))
    )
    # Only the tensors can say that such a file counts, since a 16-bit checkpoint may carry a stray one.
    if not scheme.method and checkpoint.has("model.layers.0.self_attn.o_proj.qweight"):
        fields["quantization_config"] = config_beside(folder)
        scheme = choose_scheme(fields, settings.quantization)
    if kernels is None:
        # AWQ's and GPTQ's tools write float16 for any model, but Gemma 3's activations overflow it.
        overflows = bool(scheme.method) and config.model_type == "gemma3_text"
        stored = torch.float16 if config.dtype == torch.float16 and not overflows else torch.bfloat16
        dtype = stored if settings.dtype == "auto" else getattr(torch, settings.dtype)
        kv_dtype = torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else None
        kernels = load_kernels(device.place, dtype, settings.core_table, kv_dtype)
    weights = Weights(checkpoint, kernels, scheme)
    try:
        model = build_model(config, weights)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"the model's weights do not fit in the memory of the {device.name}") from error
    log.info("%s", describe_weights(weights.packed_bytes))

    layout = Layout(model.stores, settings.page_size, kernels.kv_dtype.itemsize)
    limits = (policy.on_cpu if device.place.type == "cpu" else policy.on_gpu).override(settings)
    activation_bytes = 4 * (limits.tokens * row_values(config) + 2 * limits.seats * config.vocab_size)
    captures = shapes.enabled(settings, model.capture_shapes, layout)
    capture_rows = shapes.step_rows(captures, limits.seats + SHORT_EXTENSION, limits.tokens)
    capture_bytes = capture_rows * sum(capture.row_bytes for capture in captures)
    capture_blocks = sum(shapes.page_blocks(captures, layout))
    for kind in shapes.KINDS:
        if getattr(settings, f"enable_return_{kind}") and kind not in model.capture_shapes:
            log.warning("this model has no %s, so requests for them will be refused", kind)

    def size(table_bytes: int) -> Sizes:
        # Each step in flight has a copy of its captures on the host.
        on_device, on_host = activation_bytes + capture_bytes + table_bytes, STEPS_IN_FLIGHT * capture_bytes
        memory = measure_memory(settings, device, on_device, on_host)
        return size_caches(settings, layout, memory, limits.tokens, config.max_position_embeddings, capture_blocks)

    sizes = size(4 * layout.lanes * limits.seats * -(-size(0).max_model_len // layout.page_size))
    log.info("%s", describe_capacity(layout, sizes, config.max_position_embeddings))

    arena = Arena(layout, sizes.blocks, limits.seats, sizes.max_model_len, device)
    model.bind(arena.layer_views(kernels))
    recorder = Recorder(captures, capture_rows, device)
    runner = Runner(Passes(model, arena, recorder, device, limits.tokens, eager=settings.enforce_eager), limits.tokens)
    pace = runner.warm_up()
    identity = (checkpoint.identity(), fields, str(kernels.dtype), layout.page_size, kernels.layout, LAYOUT_VERSION)
    # These add nothing unless they are used, so that a disk cache from before they existed stays warm.
    rounding = [[pattern, kind.format, kind.group] for pattern, kind in scheme.rules if kind]
    rounding += [[str(kernels.kv_dtype)]] if kernels.kv_dtype != kernels.dtype else []
    fingerprint = hashlib.sha256(json.dumps([*identity, *rounding], sort_keys=True).encode()).hexdigest()[:32]
    return Loaded(
        device,
        kernels,
        arena,
        runner,
        pace,
        limits,
        sizes,
        fingerprint,
        config.vocab_size,
        folder,
        list(model.capture_shapes),
        captures,
        capture_rows,
        weights.packed_bytes.total(),
    )
