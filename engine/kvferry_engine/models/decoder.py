"""A decoder-only transformer: the loop that every family runs its layers in.

Once the last layer that stores KV has done so, nothing more matters for a row that is not sampled. A pass that fills
pages ends there, and one that samples goes on with the sampled rows alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from kvferry_engine.cache.layout import Stored
from kvferry_engine.models.attention import Attention
from kvferry_engine.models.latent import LatentAttention
from kvferry_engine.models.layers import GatedMlp, Mixture, Norm
from kvferry_engine.models.stream import NO_SINKS, Sinks, Stream
from kvferry_engine.models.vocabulary import Vocabulary
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Batch
from kvferry_protocol.messages import CaptureKind

Hook = Callable[[int], None]  # called with a layer's index in `stores`, before anything touches its cache


class Tail(NamedTuple):
    """The rows of a step that are sampled, and a batch of them alone."""

    rows: Tensor
    batch: Batch


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention | LatentAttention
    mlp_norm: Norm
    mlp: GatedMlp | Mixture

    @staticmethod
    def load(
        weights: Weights, config: PreTrainedConfig, attention: Attention | LatentAttention, mlp: GatedMlp | Mixture
    ) -> Layer:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        before, after = (
            Norm.load(weights / name, hidden, eps) for name in ("input_layernorm", "post_attention_layernorm")
        )
        return Layer(before, attention, after, mlp)

    @property
    def mixture(self) -> Mixture | None:
        return self.mlp if isinstance(self.mlp, Mixture) else None

    def store(self, update: Tensor | None, stream: Stream) -> Tensor:
        """The first half: add the last layer's `update` to the residual, write KV, and return what to attend with."""
        return self.attention.store(stream.normed(self.attention_norm, update), stream)

    def finish(self, q: Tensor, stream: Stream) -> Tensor | None:
        """The second half. Returns what is still to be added to the residual."""
        return self.mlp(stream.normed(self.mlp_norm, self.attention.read(q, stream)), stream)


class Decoder:
    def __init__(
        self, weights: Weights, config: PreTrainedConfig, layers: Sequence[Layer], norm: Norm | None = None
    ) -> None:
        hidden, vocab_size = config.hidden_size, config.vocab_size
        self.kernels, self.vocab_size = weights.kernels, vocab_size
        self._layers = layers
        self._storing = [layer.attention for layer in layers if not layer.attention.shares]  # always the first layers
        self._norm = norm or Norm.load(weights / "model.norm", hidden, config.rms_norm_eps)
        # A tied matrix may be saved under either name: AutoAWQ keeps the head's.
        stored = [name for name in ("model.embed_tokens", "lm_head") if weights.has(name)]
        tied = config.tie_word_embeddings and len(stored) < 2
        self._embedding = Vocabulary(
            weights, stored[0] if tied and stored else "model.embed_tokens", vocab_size, hidden
        )
        self._head = self._embedding if tied else Vocabulary(weights, "lm_head", vocab_size, hidden)
        self._logit_cap = getattr(config, "final_logit_softcapping", None)

    @property
    def stores(self) -> list[Stored]:
        return [attention.kind for attention in self._storing]

    @property
    def capture_shapes(self) -> dict[CaptureKind, tuple[int, int]]:
        """The layers and the width of a token's row, for each kind of choice that the model makes."""
        shapes: dict[CaptureKind, tuple[int, int]] = {}
        for layer in self._layers:
            if layer.attention.indexer:
                shapes["dsa_topk_indices"] = len(self._layers), layer.attention.indexer.top_k
            if layer.mixture:
                shapes["routed_experts"] = len(self._layers), layer.mixture.router.top_k
        return shapes

    def bind(self, caches: Sequence[Any]) -> None:
        """Give each entry of `stores` its cache, from `Arena.layer_views`."""
        for attention, cache in zip(self._storing, caches, strict=True):
            attention.cache = cache

    def fill(self, tokens: Tensor, batch: Batch, before: Hook) -> Tensor:
        """Write the rows' KV. The result means nothing."""
        return self._store(self.begin(tokens, batch), before)

    def logits(
        self, tokens: Tensor, batch: Batch, before: Hook, tail: Tail | None = None, sinks: Sinks = NO_SINKS
    ) -> Tensor:
        """Write the rows' KV, and return the logits of the `tail`, or of every row. `sinks` need every row."""
        return self.project(self.hidden(tokens, batch, before, tail, sinks))

    def hidden(
        self, tokens: Tensor, batch: Batch, before: Hook, tail: Tail | None = None, sinks: Sinks = NO_SINKS
    ) -> Tensor:
        """Like `logits`, but short of the last product, whose result is many times larger."""
        stream = self.begin(tokens, batch)
        stream.sinks = sinks
        q = self._store(stream, before)
        if tail:
            q = self.kernels.take_rows(q.flatten(1), tail.rows).view(-1, *q.shape[1:])
            stream = stream.narrowed(*tail)
        update = self._finish(len(self._storing) - 1, q, stream)
        for index in range(len(self._storing), len(self._layers)):
            update = self._finish(index, self._layers[index].store(update, stream), stream)
        return stream.normed(self._norm, update)

    def project(self, hidden: Tensor) -> Tensor:
        logits = self._head.logits(hidden)
        if self._logit_cap:
            self.kernels.soft_cap(logits, self._logit_cap)
        return logits

    def begin(self, tokens: Tensor, batch: Batch) -> Stream:
        return Stream(self.kernels, batch, self._embedding.embed(tokens))

    def _store(self, stream: Stream, before: Hook) -> Tensor:
        before(0)
        q = self._layers[0].store(None, stream)
        for index in range(1, len(self._storing)):
            update = self._finish(index - 1, q, stream)
            before(index)
            q = self._layers[index].store(update, stream)
        return q

    def _finish(self, index: int, q: Tensor, stream: Stream) -> Tensor | None:
        stream.layer = index
        return self._layers[index].finish(q, stream)
