"""Decides a worker's limits and memory sizes from its settings and the memory at hand. Pure functions."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass

from kvferry_engine.cache.layout import Layout
from kvferry_engine.cache.share import Share
from kvferry_engine.step import STEPS_IN_FLIGHT
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import EngineSettings
from kvferry_protocol.sizes import format_size

_CPU_SLAB_BYTES = 2**30
_MORE_MEMORY = (
    "give the worker more memory (fewer workers, as with --prefill 0, or a higher --gpu-memory-utilization), "
    "lower --max-num-batched-tokens"
)


@dataclass(frozen=True, slots=True)
class StepLimits:
    """A role's defaults for one kind of device."""

    tokens: int
    seats: int

    def override(self, settings: EngineSettings) -> StepLimits:
        tokens = settings.max_num_batched_tokens or self.tokens
        # Every running request must find a row in every step.
        return StepLimits(tokens, min(settings.max_num_seqs or self.seats, tokens))


@dataclass(frozen=True, slots=True)
class Memory:
    """Bytes that a worker may still take, once its weights are loaded and its activations allowed for."""

    host_most: int  # more than this cannot work
    host_default: int  # what it takes unless told otherwise
    device: int | None  # None where the device's memory is the host's


@dataclass(frozen=True, slots=True)
class Sizes:
    blocks: int
    slab_blocks: int
    max_model_len: int


def size_caches(
    settings: EngineSettings,
    layout: Layout,
    memory: Memory,
    step_tokens: int,
    model_limit: int,
    capture_blocks: int = 0,
    share: Share | None = None,
) -> Sizes:
    """`capture_blocks` hold one page of every capture that is enabled. Only half of the slab may be filling those.

    `memory` is one rank's, and so is the cache. Ranks that follow one scheduler pool their host memory for one slab.
    """
    share = share or Share(layout)
    pooled, slabs = (1, share.ranks.size) if share.ranks.dp_attention else (share.ranks.size, 1)
    host_most, host_default = pooled * memory.host_most, pooled * memory.host_default
    least_slab = max(2 * capture_blocks, *(group.blocks for group in layout.groups)) * layout.block_bytes
    # On a CPU the slab is the same memory as the cache, only a copy further away. Pinning it for a GPU takes time.
    usual_slab = (
        min(host_default // 8, _CPU_SLAB_BYTES)
        if memory.device is None
        else min(host_default, memory.device * layout.block_bytes // share.block_bytes)
    )
    slab = settings.host_cache_size // slabs if settings.host_cache_size else max(usual_slab, least_slab)
    if slab < least_slab:
        raise SetupError(
            f"--host-cache-size must hold at least one page; raise it to {format_size(slabs * least_slab)}"
        )
    if memory.device is None:
        most = (host_most - slab) // pooled
        default = min(most, memory.host_default * 7 // 8)
    else:
        most = default = memory.device
    if settings.host_cache_size and slab > host_most:
        raise _beyond_memory("--host-cache-size", settings.host_cache_size, slabs * host_most)
    if settings.kv_cache_size and settings.kv_cache_size > most:
        raise _beyond_memory("--kv-cache-size", settings.kv_cache_size, most)
    cache = max(settings.kv_cache_size or default, 0)
    blocks = cache // share.block_bytes

    def needed(length: int) -> int:
        return layout.most_blocks(length, STEPS_IN_FLIGHT * step_tokens)

    wanted = settings.max_model_len
    if wanted and wanted > model_limit:
        raise SetupError(
            f"--max-model-len is {wanted:,} but the model's max_position_embeddings is {model_limit:,}; lower it"
        )
    fits = bisect_right(range(1, model_limit + 1), blocks, key=needed)
    if fits < (wanted or 2):
        length = wanted or layout.page_size
        found = f"--kv-cache-size is {format_size(cache)}; raise it"
        if not settings.kv_cache_size:
            found = f"only {format_size(cache)} is left for it; {_MORE_MEMORY}"
        raise SetupError(
            f"a request of {length:,} tokens needs {format_size(needed(length) * share.block_bytes)} of KV cache "
            f"but {found}" + (f" or lower --max-model-len to {fits}" if fits > 1 else "")
        )
    return Sizes(blocks, slab // layout.block_bytes, wanted or fits)


def describe_weights(packed_bytes: Counter[str]) -> str:
    parts = ", ".join(f"{format_size(size)} in {format}" for format, size in packed_bytes.most_common())
    return f"Weights: {parts}" if len(packed_bytes) == 1 else f"Weights: {format_size(packed_bytes.total())} ({parts})"


def describe_capacity(layout: Layout, sizes: Sizes, model_limit: int, share: Share | None = None) -> str:
    share = share or Share(layout)
    each = f" on each of {share.ranks.size} ranks" if share.ranks.size > 1 else ""
    at_once = sizes.blocks / layout.most_blocks(sizes.max_model_len, STEPS_IN_FLIGHT)
    limit = "" if sizes.max_model_len == model_limit else f" (the model allows {model_limit:,})"
    return (
        f"KV cache: {format_size(sizes.blocks * share.block_bytes)}{each}, for "
        f"{sizes.blocks // layout.lanes * layout.page_size:,} tokens in every layer, or {at_once:.1f} requests at once "
        f"at the full length of {sizes.max_model_len:,} tokens{limit}"
    )


def _beyond_memory(flag: str, size: int, most: int) -> SetupError:
    return SetupError(
        f"{flag} is {format_size(size)} but this worker has {format_size(max(most, 0))} of memory left for it; "
        "lower it or give the worker more memory"
    )
