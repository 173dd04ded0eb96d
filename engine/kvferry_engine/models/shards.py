"""Which sizes divide a model, and which part of its vocabulary and feed-forward layers each rank holds."""

from __future__ import annotations

from transformers import PreTrainedConfig

from kvferry_kernels.matrices import GROUP_STEP
from kvferry_kernels.ranks import Ranks
from kvferry_protocol.errors import SetupError

_MOST_EXCESS = 1 / 14  # over an even share: about what halving a matrix's groups adds to it in scales
_VOCABULARY_STEP = 16  # tensor cores and the CPU's panels both want whole runs of outputs


def check_parallel(config: PreTrainedConfig, size: int, dp_attention: bool) -> None:
    """It needs only the config, so the refusal comes before any weights are downloaded."""
    latent = bool(getattr(config, "kv_lora_rank", None))
    if dp_attention and not latent:
        raise SetupError(
            f"--enable-dp-attention is for models with latent attention (MLA), such as DeepSeek V3, "
            f"and {config.model_type} has none; leave it out, since --tensor-parallel-size already divides its KV cache"
        )
    if size == 1 or dp_attention:
        return
    own_sizes = config.model_type.startswith("gemma4")
    layers = [config.per_layer_config[n] for n in range(config.num_hidden_layers)] if own_sizes else [config]
    heads = config.num_attention_heads
    kv_heads = [1] if latent else sorted({layer.num_key_value_heads for layer in layers})
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and all(kv % n == 0 or n % kv == 0 for kv in kv_heads)]
    if size not in sizes:
        stored = "" if latent else f" and {' or '.join(map(str, kv_heads))} KV heads"
        raise SetupError(
            f"--tensor-parallel-size {size} does not divide this model's {heads} attention heads{stored}; "
            f"these sizes do: {', '.join(map(str, sizes))}"
        )


def inner_share(ranks: Ranks, inner: int, group: int) -> range:
    """A rank's part of a feed-forward layer's inner size, in whole groups if that leaves the parts nearly equal."""

    def units(step: int) -> int:
        return -(-inner // step)

    if inner < ranks.size:
        raise SetupError(f"--tensor-parallel-size {ranks.size} cannot divide a feed-forward layer of {inner}")
    steps = [step for step in (group, 64, 32) if group and group % step == 0]
    even = [step for step in steps if -(-units(step) // ranks.size) * step <= inner / ranks.size * (1 + _MOST_EXCESS)]
    step = next(step for step in (*even, GROUP_STEP, 2, 1) if units(step) >= ranks.size)
    start, stop = (units(step) * rank // ranks.size * step for rank in (ranks.rank, ranks.rank + 1))
    return range(start, min(stop, inner))


def vocabulary_share(ranks: Ranks, vocab_size: int) -> range:
    """Every rank's is as long, so the last may run past the end."""
    each = -(-vocab_size // (ranks.size * _VOCABULARY_STEP)) * _VOCABULARY_STEP
    return range(ranks.rank * each, (ranks.rank + 1) * each)


def head_rows(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
