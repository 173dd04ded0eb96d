"""Each family's logits against transformers', and what becomes of its checkpoints and configs."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from kvferry_engine.cache.arena import Arena
from kvferry_engine.cache.layout import Layout
from kvferry_engine.models.checkpoint import SafetensorsCheckpoint
from kvferry_engine.models.families import build_model, parse_config, read_config
from kvferry_engine.models.reaches import layer_reaches
from kvferry_engine.models.stream import Sink
from kvferry_engine.models.weights import Weights
from kvferry_kernels.devices import open_device
from kvferry_kernels.interface import Batch
from kvferry_kernels.reference import ReferenceKernels
from kvferry_protocol.errors import SetupError
from kvferry_protocol.reach import Chunked, Full, Sliding
from tests.engine.harness import worker
from tests.families import EVERY_FAMILY, FAMILIES, family_config, save_family
from tests.tiny_models import TINY, greedy, prompt_of, reference_captures, save_tiny_model


@pytest.mark.parametrize(
    ("family", "window", "page_size", "step_tokens"),
    [(family, 3, 32, 7) for family in FAMILIES] + [(family, 40, 16, 50) for family in EVERY_FAMILY],
)
async def test_logits_match_transformers_under_chunked_prefill(tmp_path, family, window, page_size, step_tokens):
    model = save_family(tmp_path, family, window, vocab_size=512)
    prompt = prompt_of(120)
    async with worker(tmp_path, page_size=page_size, max_num_batched_tokens=step_tokens) as decode:
        with decode.watch_logits() as seen:
            answer = await decode.generate(prompt, 20)
            await decode.settle()
    with torch.no_grad():
        expected = model(torch.tensor([prompt + answer.tokens[:-1]]), use_cache=False).logits[0, -20:]
    torch.testing.assert_close(torch.stack(list(seen.values())), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3-moe-mixed", "mixtral"])
def test_a_pass_captures_the_choices_that_transformers_makes(tmp_path, family):
    expected = reference_captures(save_family(tmp_path, family, 9, vocab_size=512), prompt_of(30))
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    model = build_model(parse_config(read_config(tmp_path, {})), Weights(SafetensorsCheckpoint(tmp_path), kernels))
    assert model.capture_shapes == {kind: rows.shape[1:] for kind, rows in expected.items()}
    assert ("routed_experts" in expected) == (family not in ("mistral", "gemma3", "gemma4-shared"))
    layout = Layout(model.stores, 32, 4)
    arena = Arena(layout, layout.lanes, 1, 32, open_device("cpu"))
    arena.tables[:, 0, 0] = torch.arange(layout.lanes)
    model.bind(arena.layer_views(kernels))

    positions = torch.arange(30, dtype=torch.int32)
    batch = Batch(positions, positions * 0, 0, torch.tensor([0, 30], dtype=torch.int32), 30)
    places = (positions - 10).clamp(min=-1)
    shapes = model.capture_shapes.items()
    sinks = {kind: Sink(torch.full((20, *shape), -1, dtype=torch.int32), places) for kind, shape in shapes}
    model.hidden(torch.tensor(prompt_of(30), dtype=torch.int32), batch, lambda _: None, sinks=sinks)
    for kind, sink in sinks.items():
        assert sink.out.tolist() == expected[kind][10:].tolist()


async def test_layers_that_share_kv_store_none(tmp_path):
    save_family(tmp_path, "gemma4-shared", 16, vocab_size=512)
    async with worker(tmp_path) as decode:
        layers = decode.engine.pool.layout.layers
    assert [(layer.reach, layer.head_dim) for layer in layers] == [(Sliding(16), 16), (Full(), 32), (Sliding(16), 16)]


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA4_VISION = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}


@pytest.mark.parametrize(
    ("wrapper", "family", "vision", "published_prefix"),
    [
        ("gemma3", "gemma3", {"image_size": 32}, "language_model.model."),
        ("gemma4", "gemma4-experts", {"num_key_value_heads": 2, "head_dim": 8}, "model.language_model."),
        ("llama4", "llama4", LLAMA4_VISION, "language_model.model."),
        ("mistral3", "mistral", {"model_type": "pixtral", "head_dim": 8}, "language_model.model."),
    ],
)
async def test_the_text_model_in_a_multimodal_checkpoint_loads(tmp_path, wrapper, family, vision, published_prefix):
    model_type, text = family_config(family, 10)
    text = TINY | text | {"model_type": model_type, "vocab_size": 512}
    config = AutoConfig.for_model(wrapper, text_config=text, vision_config=VISION | vision, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    # transformers' own names for the text model have changed since these checkpoints were published.
    tensors = load_file(tmp_path / "model.safetensors")
    prefix = next(name for name in tensors if name.endswith("embed_tokens.weight")).removesuffix("embed_tokens.weight")
    save_file({name.replace(prefix, published_prefix): t.clone() for name, t in tensors.items()}, tmp_path / "renamed")
    (tmp_path / "renamed").replace(tmp_path / "model.safetensors")
    async with worker(tmp_path) as decode:
        assert (await decode.generate(prompt_of(40), 8)).tokens == greedy(model, prompt_of(40), 8)
    async with worker(tmp_path, hf_overrides={"max_position_embeddings": 99}) as decode:
        assert decode.worker.announcement.max_model_len == 99


@pytest.mark.parametrize("model_type", ["ministral", "gemma4_unified_text"])
async def test_a_familys_other_model_types_match_transformers(tmp_path, model_type):
    config = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32}
    model = save_tiny_model(tmp_path, model_type, vocab_size=512, tie_word_embeddings=False, **config)
    async with worker(tmp_path) as decode:
        assert (await decode.generate(prompt_of(40), 8)).tokens == greedy(model, prompt_of(40), 8)


async def test_gemma_ties_its_embeddings_by_default(tmp_path):
    model = save_family(tmp_path, "gemma3", 10, vocab_size=512, tie_word_embeddings=True)
    async with worker(tmp_path) as decode:
        assert (await decode.generate(prompt_of(40), 4)).tokens == greedy(model, prompt_of(40), 4)


@pytest.mark.parametrize(
    ("fields", "reaches"),
    [
        ({"model_type": "mistral", "sliding_window": 9}, [Sliding(9)] * 4),
        ({"model_type": "mistral", "sliding_window": None}, [Full()] * 4),
        ({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1}, [Full()] * 4),
        (
            {"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1, "use_sliding_window": True},
            [Full(), *[Sliding(9)] * 3],
        ),
        ({"model_type": "gpt_oss", "sliding_window": 9}, [Sliding(9), Full()] * 2),
        ({"model_type": "gemma3_text", "sliding_window": 9, "sliding_window_pattern": 4}, [*[Sliding(9)] * 3, Full()]),
        (
            {"model_type": "llama4_text", "attention_chunk_size": 9, "no_rope_layers": [1, 0] * 2},
            [Chunked(9), Full()] * 2,
        ),
        ({"model_type": "llama4_text", "attention_chunk_size": None, "attn_temperature_tuning": 4}, [Full()] * 4),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"] * 4}, [Full()] * 4),
    ],
)
def test_groups_come_from_layer_types_or_from_older_fields(fields, reaches):
    assert layer_reaches(parse_config(fields | {"num_hidden_layers": 4})) == reaches


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"layer_types": ["linear_attention", "full_attention"]}, "layer_types has 'linear_attention'"),
        ({"layer_types": ["nonsense", "full_attention"]}, "layer_types"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": ["chunked_attention", "full_attention"]}, "attention_chunk_size must be"),
        ({"sliding_window": None}, "sliding_window must be"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 0}, "sliding_window_pattern must be"),
        ({"model_type": "llama4_text", "no_rope_layer_interval": "LLG"}, "no_rope_layer_interval must be"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "decoder_sparse_step must be"),
        ({"sliding_window": 0}, "sliding_window must be"),
    ],
)
def test_a_config_that_cannot_be_classified_is_refused_by_its_field(fields, named):
    with pytest.raises(SetupError, match=named):
        layer_reaches(parse_config({"model_type": "gpt_oss", "num_hidden_layers": 2} | fields))
