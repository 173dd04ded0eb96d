"""The CPU kernels against the reference, and the tapes that they are recorded on."""

import dataclasses
import functools
import gc
import random

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from kvferry_kernels.cpu import CpuKernels
from kvferry_kernels.interface import Adjustments, Experts, PagedKV, Router
from kvferry_kernels.reference import ReferenceKernels
from tests.kernels import cases, logit_cases
from tests.kernels.cases import CASES, CPU, Step, ints
from tests.kernels.logit_cases import EVERY_WAY, random_adjustments, sampling_rows


@functools.cache
def kernels_for(dtype):
    return CpuKernels(CPU, dtype)


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return kernels_for(torch.float32)


# DeepSeek's routines are slow to compile for each dtype, and reach stored numbers only by what the others use too.
IN_FLOAT16 = [name for name in CASES if not name.startswith(("attention_latent", "select", "linear_heads"))]
NAMES = {torch.bfloat16: CASES, torch.float16: IN_FLOAT16, torch.float32: CASES}


@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for dtype in NAMES for name in NAMES[dtype]], ids=str)
def test_matches_the_reference(name, dtype):
    CASES[name](kernels_for(dtype))


@pytest.mark.parametrize("seed", range(30))
def test_linear_takes_any_shape(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    rows, inputs, outputs = (
        seed + 1 if seed < 20 else choose.randint(20, 300),
        choose.randint(1, 3000),
        choose.randint(1, 400),
    )
    cases.check_linear(kernels_for(torch.bfloat16), rows, inputs, outputs, bias=choose.random() < 0.5)


@pytest.mark.parametrize("seed", range(40))
def test_attention_takes_any_step_on_any_number_of_cores(kernels, monkeypatch, seed):
    choose = random.Random(seed)
    monkeypatch.setattr(kernels, "cores", choose.choice([1, 2, 7, 64]))  # how work is cut up, not how many threads run
    kv_heads = choose.randint(1, 3)
    step = Step(
        singles=tuple((choose.randint(0, 900), choose.randint(1, 2)) for _ in range(choose.randint(1, 3))),
        chunks=tuple((choose.randint(0, 600), choose.randint(1, 70)) for _ in range(choose.choice([0, 0, 1, 2]))),
        heads=kv_heads * choose.choice([1, 2, 3, 7]),
        kv_heads=kv_heads,
        head_dim=choose.choice([8, 16, 40, 48, 64, 100]),
        page_size=choose.choice([16, 32, 48, 128, 512]),
        window=choose.choice([0, 0, 7, 300]),
        chunk=choose.choice([0, 0, 0, 50]),
        sinks=choose.random() < 0.3,
    )
    cases.check_attention(kernels, step)


@pytest.mark.parametrize("seed", range(20))
def test_experts_take_any_shape_on_any_number_of_cores(kernels, monkeypatch, seed):
    choose = random.Random(seed)
    monkeypatch.setattr(kernels, "cores", choose.choice([1, 2, 7, 64]))
    rows, hidden, inner = choose.choice([1, 5, 90]), choose.choice([9, 48, 1500]), choose.choice([3, 64, 100, 215])
    experts = choose.randint(1, 6)
    options = {"bias": choose.random() < 0.5, "on_input": choose.random() < 0.3}
    cases.check_experts(kernels, rows, hidden, inner, experts, choose.randint(1, experts), **options)


def mixture_on(backend, count=6, hidden=40, inner=24):
    """Packed from transposed views, as some checkpoints store experts."""
    torch.manual_seed(0)
    stacks = torch.randn(count, hidden, 2 * inner).mT * 0.2, torch.randn(count, inner, hidden).mT * 0.2
    experts = Experts(*map(backend.pack, stacks), "silu")
    return lambda x, logits: backend.experts(x, experts, *backend.route(logits, Router(3, "softmax")))


def test_one_recording_of_experts_serves_every_routing(kernels):
    x, logits, reference = torch.randn(9, 40), torch.zeros(9, 6), mixture_on(ReferenceKernels(CPU, torch.float32))
    replay = kernels.capture(functools.partial(mixture_on(kernels), x, logits))
    for routing in (torch.randn(9, 6), torch.arange(6), torch.randn(9, 6), -torch.arange(6)):
        logits[:] = routing
        cases.assert_close(replay(), reference(x, logits))


def test_experts_give_a_row_the_same_bits_in_any_batch_on_any_number_of_cores(monkeypatch):
    kernels = kernels_for(torch.bfloat16)
    mixture, x, logits = mixture_on(kernels, inner=200), torch.randn(50, 40), torch.randn(50, 6)
    whole = mixture(x, logits)
    for rows in range(14):
        monkeypatch.setattr(kernels, "cores", 1 + rows)
        assert torch.equal(mixture(x[:rows], logits[:rows]), whole[:rows])


def test_sampling_matches_the_reference_on_many_random_settings(kernels):
    choose = random.Random(0)
    settings = [
        tuple(map(choose.choice, ([0.3, 1.0, 3.0], [0, 0, 2, 50, 900], [1.0, 0.95, 0.5, 0.05], [0, 0, 0.02, 0.5])))
        for _ in range(300)
    ]
    logit_cases.check_sample(kernels, settings, 3001)


@pytest.mark.parametrize(
    "shape",
    [torch.clone, torch.round, lambda x: x.sort().values, lambda x: x.where(x > 3.2, -torch.inf)],
    ids=["plain", "ties", "crowded", "masked"],
)
def test_a_small_top_k_of_a_large_vocabulary_matches_the_reference(kernels, shape):
    settings = [(3.0, top_k, top_p, 0) for top_k in (1, 2, 20, 38, 39) for top_p in (1.0, 0.8)]
    logit_cases.check_sample(kernels, settings * 2, 20_011, shape)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_tokens_of_the_vocabulary(kernels, value):
    logits = torch.randn(2 * len(EVERY_WAY), 2000)
    logits[: len(EVERY_WAY)], logits[:, ::7] = value, value
    tokens = kernels.sample(logits, sampling_rows(EVERY_WAY * 2))
    assert all(0 <= token < 2000 for token in tokens.tolist())


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(40, 1.0, 0.2), (40, 0.7, 0.05), (12, 0.95, 0.3)])
def test_the_tokens_drawn_are_those_that_transformers_keeps(kernels, top_k, top_p, min_p):
    logits = torch.randn(1, 40) * 2
    scores = logits / 1.5
    for warper in (TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    tokens = kernels.sample(logits.repeat(2000, 1), sampling_rows([(1.5, top_k, top_p, min_p)] * 2000))
    assert tokens.unique().tolist() == scores[0].isfinite().nonzero().flatten().tolist()


def test_a_penalty_is_the_repetition_penalty_of_transformers(kernels):
    logits, seen = torch.randn(1, 64), torch.arange(0, 64, 2)
    edits = ints([0, 32]), seen.int(), torch.full((32,), 1.3), torch.zeros(32)
    adjusted = kernels.adjust(logits, Adjustments(*edits, ints([-1]), torch.empty(0, 2, dtype=torch.int32)))
    torch.testing.assert_close(adjusted, RepetitionPenaltyLogitsProcessor(1.3)(seen[None], logits))


def test_adjusted_logits_reuse_the_memory_of_those_that_were_dropped(kernels):
    logits, adjustments = torch.randn(2, 64), random_adjustments(64, [3, 0], [-1, 0])
    held = kernels.adjust(logits, adjustments)
    (reused,) = {kernels.adjust(logits, adjustments).data_ptr() for _ in range(5)}
    assert reused != held.data_ptr()


def test_adjustments_and_scores_that_do_not_fit_the_logits_are_refused(kernels):
    logits, adjustments = torch.randn(2, 64), random_adjustments(64, [3, 0], [-1, 0])
    for wrong in ({"masks": ints([[0]])}, {"starts": ints([0, 3])}, {"biases": torch.ones(2)}):
        with pytest.raises(ValueError, match="2 rows with 3 entries and masks of 2 words"):
            kernels.adjust(logits, dataclasses.replace(adjustments, **wrong))
    with pytest.raises(ValueError, match="65 likeliest of 64"):
        kernels.score(logits, ints([0, 0]), 65)
    with pytest.raises(ValueError, match="2 rows need a token each"):
        kernels.score(logits, ints([0]), 1)


class Network:
    """A stack of gated blocks, written once for any backend."""

    def __init__(self, backend, layers, size=48):
        torch.manual_seed(0)
        self.backend, self.scale = backend, torch.ones(size)
        self.table = backend.pack(torch.randn(100, size))
        shapes = [(4 * size, size), (size, 2 * size)]
        self.blocks = [[backend.pack(torch.randn(shape) * 0.1) for shape in shapes] for _ in range(layers)]
        self.addresses = set()

    def __call__(self, tokens):
        backend = self.backend
        stream, x = backend.embed(tokens, self.table), backend.embed(tokens, self.table)
        for up, down in self.blocks:
            x = backend.linear(backend.rms_norm(x, self.scale, 1e-5, stream), up)[:]  # only a view keeps it alive
            x = backend.linear(backend.gated(*x.chunk(2, 1), "silu"), down)
            self.addresses.add(x.data_ptr())
        return x


def test_replays_follow_their_inputs_whatever_ran_in_between(kernels):
    network, reference = Network(kernels, 6), Network(ReferenceKernels(CPU, torch.float32), 6)
    tokens = torch.zeros(400, dtype=torch.int32)
    replays = {}
    for rows in (1, 3, 400, 1, 17, 3, 400, 17):
        if rows not in replays:
            replays[rows] = kernels.capture(functools.partial(network, tokens[:rows]))
        tokens.random_(100)
        cases.assert_close(replays[rows](), reference(tokens[:rows]))
        cases.assert_close(kernels.run(lambda: network(tokens[:50])), reference(tokens[:50]))


def test_layers_and_passes_share_a_few_buffers(kernels):
    network = Network(kernels, 40)
    held = [kernels.capture(functools.partial(network, ints([0] * rows))) for rows in (9, 8, 7)]
    assert len(held) == 3 and len(network.addresses) <= 4


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, 8:], lambda x: x.view(3, 4, 8)[:, 1:3].flatten(1), lambda x: x.split_with_sizes((8, 24), 1)[1]],
    ids=["slice", "heads", "split"],
)
def test_a_view_keeps_its_result_from_being_overwritten(kernels, view):
    x = torch.randn(3, 32)

    def forward():
        kept = view(kernels.add(x, None, 2.0))
        others = [kernels.add(x, None, 0.0) for _ in range(20)]
        return kernels.add(kept, view(others[-1]))

    assert torch.equal(kernels.run(forward), view(x * 2))


def test_a_tape_keeps_its_inputs_alive(kernels):
    replay = kernels.capture(lambda: kernels.embed(ints([1] * 500), kernels.pack(torch.eye(16))))
    gc.collect()
    litter = [ints([2] * 500) for _ in range(100)]
    assert litter and replay().argmax(1).eq(1).all()


def test_results_outside_a_pass_are_ready_at_once_and_stay_valid(kernels):
    weight = kernels.pack(torch.eye(16))
    first = kernels.embed(ints([3]), weight)
    kernels.run(lambda: kernels.embed(ints([5]), weight))
    assert first.argmax() == 3


def test_a_row_gets_the_same_bits_in_any_batch():
    kernels = kernels_for(torch.bfloat16)
    weight, x = kernels.pack(torch.randn(200, 300)), torch.randn(50, 300)
    whole = kernels.linear(x, weight)
    assert all(torch.equal(kernels.linear(x[:rows], weight), whole[:rows]) for rows in range(14))


def test_a_failed_recording_leaves_the_kernels_usable(kernels):
    weight = kernels.pack(torch.eye(16))
    with pytest.raises(ValueError, match="16 inputs, not 8"):
        kernels.run(lambda: kernels.linear(torch.ones(1, 8), weight))
    assert kernels.linear(torch.ones(1, 16), weight).eq(1).all()


def test_tensors_that_a_routine_would_misread_are_refused(kernels):
    weight, pages = kernels.pack(torch.eye(16)), torch.zeros(2, 1, 16, 16)
    with pytest.raises(TypeError, match=r"torch\.int32, .* torch\.int64"):
        kernels.embed(torch.tensor([1]), weight)
    with pytest.raises(ValueError, match="contiguous"):
        kernels.linear(torch.ones(16, 16).T, weight)
    with pytest.raises(ValueError, match="multiple of 16, not 8"):
        kernels.page_views(torch.zeros(2, 128), torch.zeros(2, 128), 1, 16)
    with pytest.raises(ValueError, match="page_views"):
        batch = cases.make_batch([(0, 0, 1)], [], CPU)
        kernels.attention(torch.ones(1, 1, 16), PagedKV(pages, pages, ints([[0]])), batch, cases.Attend(1.0))
    with pytest.raises(ValueError, match="not experts for rows of 16"):
        kernels.experts(torch.ones(1, 16), Experts(weight, weight, "silu"), ints([[0]]), torch.ones(1, 1))
    with pytest.raises(ValueError, match="takes 5 experts"):
        kernels.route(torch.ones(1, 4), Router(5, "softmax"))
    with pytest.raises(ValueError, match="float64"):
        CpuKernels(CPU, torch.float64)
