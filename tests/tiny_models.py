"""Tiny random models, saved as real checkpoints with SmolLM2's tokenizer, and transformers' answers for them."""

import random
from contextlib import ExitStack
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,  # smaller weights give logits too flat to show a fault
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def save_tiny_model(folder, model_type="llama", seed=0, **config):
    """Write a random model to `folder`, and return it."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **deepcopy(TINY | config))).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if (
                tensor.dim() == 1 or "bias" in name
            ):  # norms and biases start as constants, which would hide their misuse
                tensor.add_(torch.randn_like(tensor) * 0.1)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return model


def greedy(model, prompt, count):
    """The `count` tokens that transformers continues `prompt` with, ignoring end-of-sequence tokens."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            logits = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits
            tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def prompt_of(length, seed=0):
    """Random token ids that every tiny model has."""
    return random.Random(seed).choices(range(3, 512), k=length)


def worst_shortfall(model, prompt, answer):
    """How far below transformers' best logit any token of `answer` is. It is 0 for the greedy answer, in one pass."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False, logits_to_keep=len(answer)).logits[0]
    return (logits.max(-1).values - logits[range(len(answer)), answer]).max().item()


def reference_captures(model, tokens):
    """What transformers' indexers and routers choose: int32 `[tokens, layers, width]` for each kind the model has."""
    captures, layers = {}, model.model.layers

    def keep(layer, kind, read, module, _inputs, output):
        rows = read(module, output)
        blank = np.full((len(tokens), len(layers), rows.shape[1]), -1, np.int32)
        captures.setdefault(kind, blank)[:, layer] = rows.numpy()

    with ExitStack() as hooks, torch.no_grad():
        for index, layer in enumerate(layers):
            for name, module in layer.named_modules():
                if name in _CHOOSERS:
                    hooks.enter_context(module.register_forward_hook(partial(keep, index, *_CHOOSERS[name])))
        model(torch.tensor([list(tokens)]), use_cache=False, logits_to_keep=1)
    return captures


def _ascending_positions(indexer, output):
    """transformers pads with -1 or with later positions, depending on its version, and 5.17 not to the full width."""
    chosen, rows = output[0].long(), output.shape[1]
    unseen = (chosen < 0) | (chosen > torch.arange(rows).unsqueeze(1))
    ordered = chosen.masked_fill(unseen, rows).sort().values
    padding = (0, indexer.index_topk - ordered.shape[1])
    return torch.nn.functional.pad(ordered.masked_fill(ordered == rows, -1), padding, value=-1)


def _best_first(gate, output):
    """DeepSeek's router leaves its choices in no order."""
    logits, _, chosen = output
    if not hasattr(gate, "e_score_correction_bias"):  # Qwen's and Mixtral's, which are in order
        return chosen
    ranks = (logits.sigmoid() + gate.e_score_correction_bias).gather(1, chosen)
    return chosen.gather(1, ranks.argsort(descending=True))


_CHOOSERS = {
    "self_attn.indexer": ("dsa_topk_indices", _ascending_positions),
    "mlp.gate": ("routed_experts", _best_first),
    "mlp.router": ("routed_experts", lambda _, output: output[2]),  # gpt-oss
    "router": ("routed_experts", lambda _, output: output[2]),  # Gemma 4
    "feed_forward.router": ("routed_experts", lambda router, output: output[1].topk(router.top_k).indices),  # Llama 4
}
