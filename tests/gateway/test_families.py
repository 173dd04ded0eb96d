"""Each family but Llama, through the gateway and real workers, against transformers."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.engine.harness import SECRET, worker
from tests.families import FAMILIES, save_family
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of, worst_shortfall

PAGE, STEP_TOKENS, LONGEST = 16, 24, 200
# DeepSeek lets go of no pages, so it has no window to place within a page, at its end and across several.
CASES = [(family, window) for family in FAMILIES for window in ((16,) if "deepseek" in family else (5, 16, 40))]


@needs_nixl
@pytest.mark.parametrize(("family", "window"), CASES)
async def test_answers_match_cold_warm_through_prefill_and_after_eviction_and_preemption(
    start_gateway, tmp_path, family, window
):
    model = save_family(tmp_path, family, window, vocab_size=512)
    options = {"max_model_len": LONGEST, "max_num_batched_tokens": STEP_TOKENS}

    async def gateway(policy, *clients):
        members = [SimpleNamespace(id=c.source.worker_id, address=f"{c.source.host}:{c.source.port}") for c in clients]
        return await start_gateway(*members, model=str(tmp_path), disaggregate=policy, fleet_secret=SECRET)

    async def cached_tokens(gateway, prompt, max_tokens=6):
        reply = await gateway.client.completions.create(
            model="smol",
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=0,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        )
        assert len(reply.choices[0].token_ids) == max_tokens
        assert (
            worst_shortfall(model, prompt, reply.choices[0].token_ids) < 1e-4
        )  # where two tokens tie, either is right
        return reply.usage.prompt_tokens_details.cached_tokens

    async with worker(tmp_path, "prefill", **options) as prefill:
        layout = prefill.engine.pool.layout
        least = layout.most_blocks(LONGEST, 2 * STEP_TOKENS) * layout.block_bytes
        slab = layout.lanes * layout.block_bytes  # too small to keep what the device evicts
        async with worker(tmp_path, kv_cache_size=least, host_cache_size=slab, **options) as decode:
            alone, both = await gateway("never", decode), await gateway("always", prefill, decode)
            prompt = prompt_of(100)
            assert await cached_tokens(alone, prompt) == 0
            assert await cached_tokens(alone, prompt) == 96

            before = await decode.settle()
            assert await cached_tokens(both, prompt_of(150, 1)) == 0
            after = await decode.settle()
            needed = sum(group.blocks * (9 - group.reach.first_visible(144) // PAGE) for group in layout.groups)
            assert after.kv_bytes_received == needed * layout.block_bytes
            assert after.prompt_tokens_computed - before.prompt_tokens_computed == 6

            await asyncio.gather(*(cached_tokens(alone, prompt_of(3, seed), 70) for seed in range(2, 10)))
            assert (await decode.settle()).preemptions > 0
            assert await cached_tokens(alone, prompt) < 96
            await decode.settle()
            await prefill.settle()
