"""Several ranks give the logits and captures of one, and each holds its share of the weights."""

import re
import shutil
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from kvferry_engine.cache.arena import Arena
from kvferry_engine.cache.layout import LayerCache, Layout
from kvferry_engine.models.checkpoint import DummyCheckpoint, SafetensorsCheckpoint
from kvferry_engine.models.decoder import Tail
from kvferry_engine.models.families import build_model, parse_config, read_config
from kvferry_engine.models.quantized.cutting import with_inputs
from kvferry_engine.models.quantized.rounding import quantized, random_matrix
from kvferry_engine.models.quantized.schemes import Kind, choose_scheme
from kvferry_engine.models.shards import check_parallel, inner_share
from kvferry_engine.models.stream import Sink
from kvferry_engine.models.weights import Weights
from kvferry_kernels.cpu import CpuKernels
from kvferry_kernels.devices import open_device
from kvferry_kernels.interface import Batch
from kvferry_kernels.matrices import GROUP_STEP, Quantized, dense
from kvferry_kernels.ranks import Ranks
from kvferry_kernels.reference import ReferenceKernels
from kvferry_protocol.errors import SetupError
from tests.engine.quantizers import FORMATS
from tests.engine.test_quantized import WHOLE_GROUPS, quantize_checkpoint
from tests.families import EVERY_FAMILY, save_family
from tests.thread_ranks import on_each_rank
from tests.tiny_models import prompt_of, save_tiny_model

VOCABULARY = 509  # no number of ranks divides it
# What several ranks hold a copy of. Tiny models have fewer KV heads than four ranks.
COPIED = re.compile(r"indexer|_a_proj|router|\.gate\.|per_layer_(input_gate|projection|model)|\.(k|v|qkv)_proj")


class Outcome(NamedTuple):
    logits: torch.Tensor
    captures: dict
    weight_bytes: int


@cache
def kernels_of(backend, rank):
    return backend(torch.device("cpu"), torch.float32)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def run(folder, ranks, *, lengths=(12,), backend=CpuKernels, quantization=None, checkpoint=None):
    """Run a prompt whole, and again for its last row. With data-parallel attention, each rank has its own length."""
    kernels, fields = kernels_of(backend, ranks.rank), read_config(folder, {})
    kernels.ranks = ranks
    weights = Weights(checkpoint or SafetensorsCheckpoint(folder), kernels, choose_scheme(fields, quantization))
    model = build_model(parse_config(fields), weights)
    own = [replace(s, kv_heads=len(ranks.heads(s.kv_heads))) if isinstance(s, LayerCache) else s for s in model.stores]
    layout = Layout(own, 32, 4)
    arena = Arena(layout, layout.lanes, 1, 32, open_device("cpu"))
    arena.tables[:, 0, 0] = torch.arange(layout.lanes)
    model.bind(arena.layer_views(kernels))

    rows, rank_rows = (lengths[ranks.rank], lengths) if ranks.dp_attention else (lengths[0], ())
    tokens, positions = ints([-1, *prompt_of(rows - 1, rows)]) % VOCABULARY, ints(range(rows))
    batch = Batch(positions, positions * 0, 0, ints([0, rows]), rows, rank_rows)
    shapes = model.capture_shapes.items()
    sinks = {kind: Sink(torch.full((rows, *shape), -1, dtype=torch.int32), positions) for kind, shape in shapes}
    every = kernels.run(lambda: model.logits(tokens, batch, lambda _: None, sinks=sinks)).clone()
    tail = Tail(positions[-1:], Batch(positions[-1:], ints([0]), 1, ints([1]), 0, (1,) * len(rank_rows)))
    last = kernels.run(lambda: model.logits(tokens, batch, lambda _: None, tail))
    captures = {kind: sink.out.tolist() for kind, sink in sinks.items()}
    return Outcome(torch.cat((every, last)), captures, weights.packed_bytes.total())


def assert_alike(outcome, expected):
    torch.testing.assert_close(outcome.logits, expected.logits, atol=2e-4, rtol=0)
    assert outcome.captures == expected.captures


def assert_ranks_match_one(folder, copied, **options):
    """Between them, ranks hold the weights about once, but for the share that is `copied`."""
    (alone,) = on_each_rank(1, lambda ranks: run(folder, ranks, **options))
    for size in (2, 4):
        outcomes = on_each_rank(size, lambda ranks: run(folder, ranks, **options))
        for outcome in outcomes:
            assert_alike(outcome, alone)
        held = sum(outcome.weight_bytes for outcome in outcomes) / alone.weight_bytes
        assert 1 <= held <= 1.1 * (1 + (size - 1) * copied)


def save(folder, family, **sizes):
    save_family(folder, family, 5, vocab_size=VOCABULARY, vocab_size_per_layer_input=VOCABULARY, **sizes)
    return copied_share(folder)


def copied_share(folder):
    matrices = {name: one.numel() for name, one in load_file(folder / "model.safetensors").items() if one.dim() > 1}
    return sum(size for name, size in matrices.items() if COPIED.search(name)) / sum(matrices.values())


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_ranks_match_one_in_every_family(tmp_path, family):
    assert_ranks_match_one(tmp_path, save(tmp_path, family))


@pytest.mark.parametrize("backend", [CpuKernels, ReferenceKernels])
def test_ranks_match_one_with_a_tied_embedding_and_one_kv_head(tmp_path, backend):
    save_tiny_model(tmp_path, vocab_size=VOCABULARY, tie_word_embeddings=True, num_key_value_heads=1, hidden_size=72)
    assert_ranks_match_one(tmp_path, copied_share(tmp_path), backend=backend)


@pytest.fixture(scope="module")
def twelve_heads(tmp_path_factory):
    """Four ranks cut its attention's output inside groups of 32."""
    folder = tmp_path_factory.mktemp("heads")
    sizes = {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 4}
    save_tiny_model(folder, vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    return folder


@pytest.mark.parametrize("format", FORMATS)
def test_ranks_match_one_in_every_published_format(twelve_heads, tmp_path, format):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(twelve_heads / name, tmp_path)
    quantize_checkpoint(tmp_path, format)
    assert_ranks_match_one(tmp_path, 0)


@pytest.mark.parametrize(
    ("family", "format", "sizes"),
    [
        ("deepseek_v32", "fp8-ue8m0", WHOLE_GROUPS | {"moe_intermediate_size": 96}),
        ("llama4", "compressed-int4-zeros", {"intermediate_size_mlp": 96}),
        ("phi3", "gptq-act-order", {}),
    ],
)
def test_ranks_match_one_with_quantized_experts_and_fused_projections(tmp_path, family, format, sizes):
    copied = save(tmp_path, family, **sizes)
    quantize_checkpoint(tmp_path, format)
    assert_ranks_match_one(tmp_path, copied)


@pytest.mark.parametrize(("family", "quantization"), [("gpt-oss", "int4"), ("deepseek_v3", "int8"), ("phi3", "fp8")])
def test_rounding_while_loading_gives_one_model_whatever_the_ranks(tmp_path, family, quantization):
    assert_ranks_match_one(tmp_path, save(tmp_path, family), quantization=quantization)


def test_ranks_match_one_with_dummy_mxfp4_experts(tmp_path):
    copied = save(tmp_path, "gpt-oss", quantization_config={"quant_method": "mxfp4"})
    assert_ranks_match_one(tmp_path, copied, checkpoint=DummyCheckpoint())


@pytest.mark.parametrize("backend", [CpuKernels, ReferenceKernels])
def test_with_data_parallel_attention_each_rank_answers_for_its_own_uneven_rows(tmp_path, backend):
    save(tmp_path, "deepseek_v32")
    tensors = load_file(tmp_path / "model.safetensors")
    divided = sum(tensor.nbytes for name, tensor in tensors.items() if re.search(r"mlp\..*_proj", name))
    alone = {rows: run(tmp_path, Ranks(), lengths=(rows,), backend=backend) for rows in (1, 7, 12)}
    for lengths in ((12, 1), (7, 12, 1)):
        outcomes = on_each_rank(
            len(lengths),
            lambda ranks, lengths=lengths: run(tmp_path, ranks, lengths=lengths, backend=backend),
            dp_attention=True,
        )
        for outcome, rows in zip(outcomes, lengths, strict=True):
            assert_alike(outcome, alone[rows])
        assert sum(alone[1].weight_bytes - outcome.weight_bytes for outcome in outcomes) == (len(lengths) - 1) * divided


@pytest.mark.parametrize("kind", [Kind("int8"), Kind("fp8", 128), Kind("int4", 64), Kind("fp4", 32)], ids=str)
def test_inputs_are_cut_exactly_anywhere_and_stay_compressed_on_the_kernels_step(kind):
    shape = (2, 8, 400)
    matrix = random_matrix("m", shape, kind) if kind.format == "fp4" else quantized(torch.randn(shape), kind)
    for start, stop in pairwise((0, 48, 128, 144, 200, 301, 400)):
        part = with_inputs(matrix, range(start, stop))
        assert torch.equal(dense(part), dense(matrix)[..., start:stop])
        assert isinstance(part, Quantized) or start % GROUP_STEP


@pytest.mark.parametrize(
    ("inner", "group", "size", "widths"),
    [
        (2048, 128, 8, {256}),
        (768, 128, 4, {192}),
        (2880, 32, 8, {352, 384}),
        (11008, 128, 4, {2688, 2816}),
        (11008, 0, 4, {2752}),
        (24, 0, 4, {6}),
    ],
)
def test_the_inner_size_is_cut_between_groups_unless_that_is_too_uneven(inner, group, size, widths):
    shares = [inner_share(Ranks(rank, size), inner, group) for rank in range(size)]
    assert [index for share in shares for index in share] == list(range(inner))
    assert set(map(len, shares)) == widths


@pytest.mark.parametrize(
    ("model_type", "fields", "size", "sizes"),
    [
        ("llama", {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}, 2, "1, 3, 9"),
        ("qwen2", {"num_attention_heads": 12, "num_key_value_heads": 4}, 6, "1, 2, 4, 12"),
        ("gemma4_text", {}, 3, "1, 2, 4, 8"),
        ("deepseek_v3", {}, 6, "1, 2, 4, 8, 16, 32, 64, 128"),
    ],
)
def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do(model_type, fields, size, sizes):
    with pytest.raises(SetupError, match=f"--tensor-parallel-size {size} does not divide.*these sizes do: {sizes}$"):
        check_parallel(AutoConfig.for_model(model_type, **fields), size, False)


def test_data_parallel_attention_needs_latent_attention_and_divides_no_heads():
    check_parallel(AutoConfig.for_model("deepseek_v3"), 6, True)
    with pytest.raises(SetupError, match=r"--enable-dp-attention is for .*MLA.* and llama has none"):
        check_parallel(AutoConfig.for_model("llama"), 2, True)
