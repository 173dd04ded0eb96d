"""Loads a model, sizes its caches and warms it up: everything between a worker's settings and its first step."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from kvferry_engine.cache.arena import Arena
from kvferry_engine.cache.layout import Layout
from kvferry_engine.cache.share import Share
from kvferry_engine.captures import shapes
from kvferry_engine.captures.recorder import Recorder
from kvferry_engine.memory import measure_memory
from kvferry_engine.models.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from kvferry_engine.models.families import build_model, parse_config, read_config, row_values
from kvferry_engine.models.quantized.schemes import choose_scheme, config_beside
from kvferry_engine.models.rope import fix_rope
from kvferry_engine.models.shards import check_parallel
from kvferry_engine.models.weights import Weights
from kvferry_engine.passes import Passes
from kvferry_engine.ranks.following import Follower
from kvferry_engine.ranks.group import Group, rank_environments, start_group
from kvferry_engine.ranks.leading import Followers, JointPasses, LeadingPasses
from kvferry_engine.runner import Pace, Runner
from kvferry_engine.sizing import Memory, Sizes, StepLimits, describe_capacity, describe_weights, size_caches
from kvferry_engine.step import SHORT_EXTENSION, STEPS_IN_FLIGHT
from kvferry_kernels.backends import load_kernels
from kvferry_kernels.devices import Device, open_device
from kvferry_kernels.interface import Kernels
from kvferry_kernels.ranks import ALONE
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import log
from kvferry_protocol.messages import CaptureKind
from kvferry_protocol.model_files import model_folder, text_digest
from kvferry_protocol.settings import EngineSettings, Role, WorkerSettings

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
    weight_bytes: int  # of this rank
    group: Group | None  # None for a worker of one rank
    followers: Followers | None  # in tensor parallelism

    @property
    def text_digest(self) -> str:
        return text_digest(self.folder)


@dataclass(frozen=True, slots=True)
class _Rank:
    """What every rank has once it can run passes."""

    passes: Passes
    limits: StepLimits
    sizes: Sizes
    fingerprint: str
    folder: Path
    captures: list[shapes.Capture]
    capture_rows: int
    weight_bytes: int


def follow(settings: WorkerSettings, policy: Policy, group: Group) -> NoReturn:
    """Be a rank other than 0 in tensor parallelism."""
    rank = _load_rank(settings, policy, None, group, JointPasses)
    Follower(group, rank.passes, rank.sizes.slab_blocks * rank.passes.arena.layout.block_bytes).run()


def check_config(folder: Path, settings: EngineSettings, size: int) -> None:
    """Refuse what the config alone rules out, since a model that needs several devices can take hours to download."""
    fields = read_config(folder, settings.hf_overrides)
    check_parallel(parse_config(fields), size, settings.enable_dp_attention)
    choose_scheme(fields, settings.quantization)


def check_ranks(settings: WorkerSettings) -> None:
    """Refuse ranks that do not suit this machine or the model. It fetches no weights."""
    rank_environments(settings)
    check_config(model_folder(settings, weights=False), settings, settings.tensor_parallel_size)


def start_ranks(
    settings: WorkerSettings, policy: Policy, entry: Callable[..., object] = follow, *, own_process: bool = True
) -> Group | None:
    """Start the ranks that the settings ask for besides this one, as `start_group` does, if they suit the model."""
    if settings.tensor_parallel_size == 1:
        return None
    check_ranks(settings)
    # They get the folder, so that all load one revision and none asks the hub again.
    folder = model_folder(settings, weights=settings.load_format != "dummy")
    settings = settings.model_copy(update={"model": str(folder), "revision": None})
    return start_group(settings, policy, entry, own_process=own_process)


def load(
    settings: WorkerSettings,
    policy: Policy,
    kernels: Kernels[Any] | None = None,
    *,
    group: Group | None = None,
    passes: Callable[..., Passes] = Passes,
    runner: Callable[[Passes, int], Runner] = Runner,
) -> Loaded:
    """`kernels`, if given, replace the device's own and decide the dtype. `group` is from `start_ranks`."""
    followers = Followers(group) if group and not group.ranks.dp_attention else None
    with group.starting() if group else nullcontext():
        rank = _load_rank(settings, policy, kernels, group, partial(LeadingPasses, followers) if followers else passes)
        running = runner(rank.passes, rank.limits.tokens)
        pace = running.warm_up()
    if group:
        # With data-parallel attention each rank has a watchdog of its own, and NIXL is still to be loaded.
        group.watch.serving, group.watch.expects_beats = True, bool(followers)
    model = rank.passes.model
    return Loaded(
        rank.passes.device,
        model.kernels,
        rank.passes.arena,
        running,
        pace,
        rank.limits,
        rank.sizes,
        rank.fingerprint,
        model.vocab_size,
        rank.folder,
        list(model.capture_shapes),
        rank.captures,
        rank.capture_rows,
        rank.weight_bytes,
        group,
        followers,
    )


def _load_rank(
    settings: WorkerSettings,
    policy: Policy,
    kernels: Kernels[Any] | None,
    group: Group | None,
    make_passes: Callable[..., Passes],
) -> _Rank:
    settings, ranks = (group.settings, group.ranks) if group else (settings, ALONE)
    device = open_device(settings.device)
    # The config comes first, so that a model that is not supported is refused before its weights are downloaded.
    folder = model_folder(settings, weights=False)
    fields = read_config(folder, settings.hf_overrides)
    config = parse_config(fields)
    check_parallel(config, ranks.size, settings.enable_dp_attention)
    identified = ranks.dp_attention or not ranks.rank  # a follower names no pages
    fields |= fix_rope(config, settings.max_model_len)
    scheme = choose_scheme(fields, settings.quantization)
    checkpoint: Checkpoint = (
        DummyCheckpoint()
        if settings.load_format == "dummy"
        else SafetensorsCheckpoint(model_folder(settings, weights=True), identified=identified)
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
    kernels.ranks = ranks
    weights = Weights(checkpoint, kernels, scheme)
    try:
        model = build_model(config, weights)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"the model's weights do not fit in the memory of the {device.name}") from error
    log.info("%s", describe_weights(weights.packed_bytes))

    layout = Layout(model.stores, settings.page_size, kernels.kv_dtype.itemsize)
    share = Share(layout, ranks)
    limits = (policy.on_cpu if device.place.type == "cpu" else policy.on_gpu).override(settings)
    activation_bytes = 4 * (limits.tokens * row_values(config, ranks) + 2 * limits.seats * config.vocab_size)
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
        memory = _least(memory, group) if group else memory
        longest = config.max_position_embeddings
        return size_caches(settings, layout, memory, limits.tokens, longest, capture_blocks, share)

    sizes = size(4 * layout.lanes * limits.seats * -(-size(0).max_model_len // layout.page_size))
    log.info("%s", describe_capacity(layout, sizes, config.max_position_embeddings, share))

    arena = Arena(layout, sizes.blocks, limits.seats, sizes.max_model_len, device, ranks)
    model.bind(arena.layer_views(kernels))
    recorder = Recorder(captures, capture_rows, device)
    passes = make_passes(model, arena, recorder, device, limits.tokens, eager=settings.enforce_eager)
    stored_as = checkpoint.identity() if identified else None
    identity = (stored_as, fields, str(kernels.dtype), layout.page_size, kernels.layout, LAYOUT_VERSION)
    # These add nothing unless they are used, so that a disk cache from before they existed stays warm.
    rounding = [[pattern, kind.format, kind.group] for pattern, kind in scheme.rules if kind]
    rounding += [[str(kernels.kv_dtype)]] if kernels.kv_dtype != kernels.dtype else []
    fingerprint = hashlib.sha256(json.dumps([*identity, *rounding], sort_keys=True).encode()).hexdigest()[:32]
    return _Rank(passes, limits, sizes, fingerprint, folder, captures, capture_rows, weights.packed_bytes.total())


def _least(memory: Memory, group: Group) -> Memory:
    """What the poorest rank has, so that all come to the same sizes."""
    each = group.gather([memory.host_most, memory.host_default, memory.device or 0])
    host_most, host_default, device = map(min, zip(*each, strict=True))
    return Memory(host_most, host_default, None if memory.device is None else device)
