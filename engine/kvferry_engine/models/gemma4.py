"""Gemma 4's text model. To Gemma 3 it adds wider heads in full layers, last layers that read earlier layers' KV, an
embedding of each token for each layer, and experts beside the MLP."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder, Layer
from kvferry_engine.models.gemma3 import NORMS, Gemma3, GemmaLayer, scaled_embedding
from kvferry_engine.models.layers import GatedMlp, Mixture, Norm, activation_named
from kvferry_engine.models.reaches import layer_reaches
from kvferry_engine.models.rope import load_rope
from kvferry_engine.models.stream import Stream
from kvferry_engine.models.vocabulary import Vocabulary
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Batch, Rope, Router
from kvferry_protocol.errors import SetupError
from kvferry_protocol.reach import Reach, Sliding


class _ExpertBlock:
    """Experts that work from the residual, and whose output joins the MLP's."""

    def __init__(self, weights: Weights, config: PreTrainedConfig) -> None:
        kernels, eps = weights.kernels, config.rms_norm_eps
        count, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self._after_mlp = Norm.load(weights / "post_feedforward_layernorm_1", hidden, eps)
        self._before = Norm.load(weights / "pre_feedforward_layernorm_2", hidden, eps)
        self._after = Norm.load(weights / "post_feedforward_layernorm_2", hidden, eps)
        self._router_norm = Norm(kernels, weights.vector("router.scale", hidden) * hidden**-0.5, eps)
        activation = activation_named(config.hidden_activation)
        experts = (weights / "experts").stacked_experts(count, hidden, inner, activation)
        router = Router(config.top_k_experts, "softmax", weights.vector("router.per_expert_scale", count))
        self.mixture = Mixture(weights.scorer("router.proj", count, hidden), router, experts)

    def __call__(self, mlp_output: Tensor, stream: Stream) -> Tensor:
        routed = self.mixture(self._before(stream.residual), stream, self._router_norm(stream.residual))
        return stream.kernels.add(self._after_mlp(mlp_output), self._after(routed))


class _LayerInput:
    """Gates a layer's own embedding of each token by the residual."""

    def __init__(self, weights: Weights, config: PreTrainedConfig, index: int) -> None:
        hidden, size = config.hidden_size, config.hidden_size_per_layer_input
        self._columns = slice(index * size, (index + 1) * size)
        self._activation = activation_named(config.hidden_activation)
        self._gate = weights.linear(hidden, {"per_layer_input_gate": size})
        self._projection = weights.linear(size, {"per_layer_projection": hidden})
        self._norm = Norm.load(weights / "post_per_layer_input_norm", hidden, config.rms_norm_eps)

    def __call__(self, stream: Stream) -> Tensor:
        assert stream.layer_inputs is not None
        kernels, gate = stream.kernels, stream.kernels.linear(stream.residual, self._gate)
        gated = kernels.gated(gate, stream.layer_inputs[:, self._columns], self._activation)
        return self._norm(kernels.linear(gated, self._projection))


@dataclass(frozen=True)
class _Layer(GemmaLayer):
    experts: _ExpertBlock | None
    layer_input: _LayerInput | None
    scalar: float

    @property
    def mixture(self) -> Mixture | None:
        return self.experts.mixture if self.experts else None

    def finish(self, q: Tensor, stream: Stream) -> None:
        update = self.mlp(self.mlp_input(q, stream), stream)
        update = self.after_mlp(self.experts(update, stream) if self.experts else update)
        if self.layer_input:
            stream.residual = stream.kernels.add(stream.residual, update)
            update = self.layer_input(stream)
        stream.residual = stream.kernels.add(stream.residual, update, self.scalar)


class _WithLayerInputs(Gemma3):
    def __init__(self, weights: Weights, config: PreTrainedConfig, layers: Sequence[Layer]) -> None:
        super().__init__(weights, config, layers)
        model, hidden = weights / "model", config.hidden_size
        self._size = size = config.hidden_size_per_layer_input
        self._inputs = Vocabulary(
            model, "embed_tokens_per_layer", config.vocab_size_per_layer_input, len(layers) * size
        )
        self._projection = model.linear(hidden, {"per_layer_model_projection": len(layers) * size})
        # The projection is to be divided by the root of `hidden`, which a norm notices only through its epsilon.
        self._projection_norm = Norm.load(model / "per_layer_projection_norm", size, config.rms_norm_eps * hidden)

    def begin(self, tokens: Tensor, batch: Batch) -> Stream:
        kernels, stream = self.kernels, super().begin(tokens, batch)
        projected = kernels.linear(stream.residual, self._projection).view(tokens.shape[0], -1, self._size)
        embedded = scaled_embedding(kernels, self._inputs.embed(tokens), self._size)
        stream.layer_inputs = kernels.add(self._projection_norm(projected).flatten(1), embedded, 0.5**0.5)
        return stream


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    if config.use_bidirectional_attention == "all":
        raise SetupError("the config sets use_bidirectional_attention to all, which is not supported")
    # The unified models have neither of these.
    layer_inputs, experts = (
        getattr(config, "hidden_size_per_layer_input", 0),
        getattr(config, "enable_moe_block", False),
    )
    if layer_inputs and config.vocab_size_per_layer_input < config.vocab_size:
        raise SetupError("the config's vocab_size_per_layer_input is smaller than its vocab_size")
    reaches, hidden = layer_reaches(config), config.hidden_size
    storing = config.num_hidden_layers - config.num_kv_shared_layers
    if set(reaches[: max(storing, 0)]) != set(reaches):
        raise SetupError("the config's num_kv_shared_layers leaves one of its layer_types with no layer that stores KV")
    ropes = {
        kind: load_rope(config.per_layer_config[kind], weights.kernels.device, kind) for kind in set(config.layer_types)
    }

    last_storing: dict[Reach, Attention] = {}
    layers = []
    for index, (reach, kind) in enumerate(zip(reaches, config.layer_types, strict=True)):
        own, shares = weights / "model.layers" / index, last_storing[reach] if index >= storing else None
        attention = _attention(own / "self_attn", config.per_layer_config[index], reach, ropes[kind], shares)
        last_storing[reach] = shares or attention
        before_attention, before_mlp, *after = (Norm.load(own / name, hidden, config.rms_norm_eps) for name in NORMS)
        inner = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
        layers.append(
            _Layer(
                before_attention,
                attention,
                before_mlp,
                GatedMlp(own / "mlp", hidden, inner, config.hidden_activation),
                after_attention=after[0],
                after_mlp=after[1],
                experts=_ExpertBlock(own, config) if experts else None,
                layer_input=_LayerInput(own, config, index) if layer_inputs else None,
                scalar=own.tensor("layer_scalar", 1).item(),
            )
        )
    return (_WithLayerInputs if layer_inputs else Gemma3)(weights, config, layers)


def _attention(
    weights: Weights, config: PreTrainedConfig, reach: Reach, rope: Rope, shares: Attention | None
) -> Attention:
    keys_are_values = config.attention_k_eq_v and not isinstance(reach, Sliding)
    stored = () if shares else ("k_proj",) if keys_are_values else ("k_proj", "v_proj")
    attention = Attention.load(weights, config, reach, rope, scale=1.0, stored=stored)
    attention.shares = shares
    attention.q_norm = Norm.load(weights / "q_norm", config.head_dim, config.rms_norm_eps)
    if not shares:
        attention.k_norm = Norm.load(weights / "k_norm", config.head_dim, config.rms_norm_eps)
        attention.v_norm = Norm.unscaled(weights.kernels, config.head_dim, config.rms_norm_eps)
    return attention
