"""DeepSeek V3 and V3.2 against transformers, and what their caches hold."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvferry_engine.models.checkpoint import DummyCheckpoint
from kvferry_engine.models.families import build_model, parse_config
from kvferry_engine.models.weights import Weights
from kvferry_kernels.reference import ReferenceKernels
from kvferry_protocol.errors import SetupError
from tests.engine.harness import worker
from tests.families import DEEPSEEK, family_config, save_family
from tests.marks import needs_nixl
from tests.tiny_models import TINY, prompt_of

K = 12
SMALL = {"max_model_len": 256, "max_num_batched_tokens": 40}
# V3.2's config.json as published, less the fields that equal transformers' defaults. Those are its sizes.
PUBLISHED = {
    "model_type": "deepseek_v32",
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 1,
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
    "rope_theta": 10000,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}


def reference_kernels():
    return ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module", params=["deepseek_v3", "deepseek_v32"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_family(folder, request.param, K, vocab_size=512)


async def ask(client, reference, prompt, count=6, **options):
    """Check every logit of an answer, and return how many prompt tokens came from each source."""
    before = (await client.settle()).prompt_tokens_by_source
    with client.watch_logits() as seen:
        answer = await client.generate(prompt, count, **options)
        after = (await client.settle()).prompt_tokens_by_source
    with torch.no_grad():
        expected = reference(torch.tensor([prompt + answer.tokens[:-1]]), use_cache=False).logits[0, -count:]
    torch.testing.assert_close(torch.stack(list(seen.values())), expected, atol=2e-4, rtol=0)
    return {
        source: tokens - before.get(source, 0) for source, tokens in after.items() if tokens != before.get(source, 0)
    }


@pytest.mark.parametrize("backend", ["reference", "cpu"])
async def test_logits_match_on_prompts_shorter_and_much_longer_than_k(model, backend):
    folder, reference = model
    async with worker(folder, kernels=reference_kernels() if backend == "reference" else None, **SMALL) as decode:
        for length in (1, K - 3, 15 * K):  # the second passes k while it decodes
            await ask(decode, reference, prompt_of(length, length))


@needs_nixl
async def test_logits_match_after_a_handover_and_from_every_tier(model, tmp_path):
    folder, reference = model
    prompt = prompt_of(200)
    async with worker(folder, "prefill", **SMALL) as prefill:
        block = prefill.engine.pool.layout.block_bytes
        sizes = {"kv_cache_size": 20 * block, "host_cache_size": 64 * block, "disk_cache_dir": str(tmp_path)}
        async with worker(folder, **SMALL, **sizes) as decode:
            assert (await ask(decode, reference, prompt, through=prefill))["computed"] == 8
            assert (await decode.settle()).kv_bytes_received == 12 * block
            assert await ask(decode, reference, prompt) == {"device": 192, "computed": 8}
            for seed in (1, 2):
                await decode.generate(prompt_of(200, seed), 1)
            assert await ask(decode, reference, prompt) == {"host": 192, "computed": 8}
    async with worker(folder, **SMALL, **sizes) as restarted:
        assert await ask(restarted, reference, prompt) == {"disk": 192, "computed": 8}


@pytest.mark.parametrize(
    "fields",
    [
        {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": None, "first_k_dense_replace": 0},
        {"attention_bias": True, "norm_topk_prob": False, "n_shared_experts": 2, "n_group": 1, "topk_group": 1},
        {"rope_scaling": DEEPSEEK["rope_scaling"] | {"mscale_all_dim": 0.7}, "rms_norm_eps": 0.01},
    ],
    ids=["plain-queries", "biases-and-one-group", "unequal-mscales"],
)
async def test_v3s_other_options_match(tmp_path, fields):
    reference = save_family(tmp_path, "deepseek_v3", K, vocab_size=512, **fields)
    async with worker(tmp_path, **SMALL) as decode:
        await ask(decode, reference, prompt_of(50))


async def test_experts_load_by_their_published_names_and_the_extra_layer_is_passed_over(tmp_path):
    reference = save_family(tmp_path, "deepseek_v32", K, vocab_size=512)
    tensors = load_file(tmp_path / "model.safetensors")
    assert {"model.layers.2.mlp.experts.11.up_proj.weight", "model.layers.2.self_attn.indexer.wk.weight"} < set(tensors)
    extra = {f"model.layers.3.{name}.weight": torch.ones(2) for name in ("eh_proj", "embed_tokens", "shared_head.head")}
    save_file(tensors | extra, tmp_path / "extended")
    (tmp_path / "extended").replace(tmp_path / "model.safetensors")
    async with worker(tmp_path, **SMALL) as decode:
        await ask(decode, reference, prompt_of(30))


@pytest.mark.parametrize(("model_type", "values"), [("deepseek_v3", 512 + 64), ("deepseek_v32", 512 + 64 + 128)])
async def test_at_the_real_head_sizes_a_token_caches_the_latent_and_index_key_and_no_more(tmp_path, model_type, values):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED | {"model_type": model_type}))
    fewer = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16, "num_attention_heads": 4}
    narrower = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank"), 32)
    overrides = fewer | narrower | {"vocab_size": 512}
    async with worker(tmp_path, load_format="dummy", dtype="bfloat16", hf_overrides=overrides, **SMALL) as decode:
        assert len((await decode.generate(prompt_of(40), 4)).tokens) == 4
        layout, arena, blocks = decode.engine.pool.layout, decode.engine.loaded.arena, decode.engine.pool.blocks
    assert layout.lanes == 1
    assert [buffer.nbytes for buffer in arena.buffers] == [blocks * layout.page_size * 2 * values * 2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ({"n_routed_experts": 4}, "n_group must be from 1 to 2 (half of n_routed_experts), not 4"),
        ({"n_group": 5}, "n_group of 5 does not divide"),
        ({"topk_group": 5}, "topk_group must be from 1 to 4"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok must be from 1 to 6"),
        ({"index_topk": 0}, "index_topk must be 1 or more"),
        ({"index_head_dim": 8}, "qk_rope_head_dim must be from 2 to 8 (index_head_dim)"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused_by_its_field(fields, message):
    model_type, config = family_config("deepseek_v32", K)
    config = parse_config(TINY | config | fields | {"model_type": model_type})
    with pytest.raises(SetupError, match=re.escape(message)):
        build_model(config, Weights(DummyCheckpoint(), reference_kernels()))
