"""Comparisons with the reference of what follows a forward pass: adjusting, sampling and scoring its logits."""

from dataclasses import fields
from functools import partial
from itertools import accumulate

import torch

from kvferry_kernels.interface import Adjustments, SamplingRows
from tests.kernels.comparing import activation_dtype, both, ints, place, run, seeded


def on_device(record, device):
    return type(record)(*(getattr(record, field.name).to(device) for field in fields(record)))


def sampling_rows(settings):
    """`settings` holds each row's (temperature, top_k, top_p), and then its min_p if it has one."""
    temperature, top_k, top_p, min_p = zip(*((*setting, 0.0)[:4] for setting in settings), strict=True)
    seeds = torch.randint(2**63 - 1, (len(settings),))
    seeds[0], seeds[-1] = 0, 2**63 - 1
    positions = torch.randint(200_000, (len(settings),), dtype=torch.int32)
    floats = partial(torch.tensor, dtype=torch.float32)
    return SamplingRows(floats(temperature), ints(top_k), floats(top_p), seeds, positions, floats(min_p))


def check_sample(kernels, settings, vocabulary, shape=lambda logits: logits * 2, dtype=None):
    logits = shape(torch.randn(len(settings), vocabulary)).to(dtype or activation_dtype(kernels))
    rows = sampling_rows(settings)

    def outcome(backend):
        given = place(logits, backend.device)
        tokens = run(backend, partial(backend.sample, given, on_device(rows, backend.device)))
        assert torch.equal(given.cpu(), logits), "sampling must leave the logits as they were"
        return tokens

    torch.testing.assert_close(*map(outcome, both(kernels)), rtol=0, atol=0)


def check_broken_logits(kernels, vocabulary=300):
    """Rows that are all NaN, all -inf, or partly NaN or inf."""
    logits = torch.randn(4, vocabulary)
    logits[0], logits[1], logits[2, ::7], logits[3, ::7] = torch.nan, -torch.inf, torch.nan, torch.inf
    logits = logits.repeat(2, 1).to(kernels.device)
    rows = sampling_rows([GREEDY] * 4 + [(0.8, 50, 0.6, 0.1)] * 4)
    tokens = kernels.sample(logits, on_device(rows, kernels.device))
    _, ids = kernels.score(logits[:4], tokens[:4], 3)
    assert all(0 <= token < vocabulary for token in tokens.tolist() + ids.flatten().tolist())


def random_adjustments(vocabulary, entries, mask_rows):
    """Row r has `entries[r]` edits, of which a few name tokens outside the vocabulary."""
    tokens = torch.cat([torch.randperm(vocabulary + 4)[:count] - 2 for count in entries]).int()
    masks = torch.randint(-(2**31), 2**31, (max(mask_rows) + 1, -(-vocabulary // 32)), dtype=torch.int32)
    masks[:, 1::5], masks[:, 2::5] = 0, -1
    penalties, biases = torch.rand(len(tokens)) + 0.5, torch.randn(len(tokens)) * 3
    biases[::11] = -1e9
    return Adjustments(ints([0, *accumulate(entries)]), tokens, penalties, biases, ints(mask_rows), masks)


def check_adjust(kernels, vocabulary, entries, mask_rows):
    logits = (torch.randn(len(entries), vocabulary) * 3).to(activation_dtype(kernels))
    logits[:, 3::17], logits[:, 4::17] = 0, -torch.inf
    adjustments = random_adjustments(vocabulary, entries, mask_rows)

    def outcome(backend):
        given, edits = place(logits, backend.device), on_device(adjustments, backend.device)
        adjusted = backend.adjust(given, edits)
        assert torch.equal(given.cpu(), logits), "adjusting must leave the logits as they were"
        backend.adjust(backend.run(partial(backend.add, given, None, 2.0)), edits)  # neither may overwrite the result
        return adjusted.cpu()

    torch.testing.assert_close(*map(outcome, both(kernels)))


def check_score(kernels, rows, vocabulary, top, shape=lambda logits: logits * 3, dtype=None):
    logits = shape(torch.randn(rows, vocabulary)).to(dtype or activation_dtype(kernels))
    tokens = [vocabulary - 1, 0, vocabulary, -1, *torch.randint(vocabulary, (rows,)).tolist()][:rows]

    def outcome(backend):
        given, named = place(logits, backend.device), ints(tokens, backend.device)
        scores = backend.score(given, named, top)
        backend.score(backend.run(partial(backend.add, given, None, -1.0)), named, 0)  # neither may overwrite them
        return [part.cpu() for part in scores]

    (logprobs, ids), (expected, expected_ids) = map(outcome, both(kernels))
    torch.testing.assert_close(ids, expected_ids, rtol=0, atol=0)
    torch.testing.assert_close(logprobs, expected, rtol=1e-6, atol=3e-5)


def forbid_most(logits):
    """As a grammar does: a few tokens, none of them early, are all that is allowed."""
    logits[:, : logits.shape[1] * 2 // 3] = -torch.inf
    return logits.masked_fill(torch.arange(logits.shape[1]) % 401 != 0, -torch.inf)


def last_resorts(logits):
    """The few tokens that are allowed are also held back by a bias. Floats are 64 apart there, so some tie."""
    return forbid_most(logits * 40 - 1e9)


GREEDY, PLAIN = (0.0, 0, 1.0), (1.0, 0, 1.0)
EVERY_WAY = [GREEDY, PLAIN, (0.7, 0, 0.9), (1.3, 40, 1.0), (0.8, 50, 0.6), (0.0, 5, 0.5), (2.0, 0, 0.3)]
LIMITS = [(1.0, 1, 1.0), (1.0, 0, 1e-6), (1e-6, 0, 1.0), (1e-6, 3, 0.9), (1.0, 300, 1.0), (1.0, 10**9, 0.999)]
# So hot that every kept token is about as likely as any other: one too many or too few soon shows.
HOT = [(50.0, 2, 1.0), (50.0, 3, 1.0), (50.0, 0, 0.3), (50.0, 5, 0.5)] * 5
MIN_P = [(50.0, 0, 1.0, 0.97), (50.0, 0, 0.5, 0.95), (50.0, 4, 0.9, 0.98), (50.0, 0, 1.0, 1.0)] * 3

LOGIT_CASES = {
    "sample_every_way": seeded(check_sample, EVERY_WAY, 1003),
    "sample_large_vocabulary": seeded(check_sample, [GREEDY, PLAIN, (0.9, 60, 0.8)], 20011),
    "sample_at_the_limits": seeded(check_sample, LIMITS, 300),
    "sample_keeps_exactly_the_right_tokens": seeded(check_sample, HOT, 11),
    "sample_keeps_ties": seeded(check_sample, [GREEDY, *HOT], 11, torch.round),
    "sample_equal_logits": seeded(check_sample, EVERY_WAY, 5000, torch.zeros_like),
    "sample_negative_logits": seeded(check_sample, EVERY_WAY, 100, lambda logits: logits - 30),
    "sample_forbidden_tokens": seeded(check_sample, EVERY_WAY, 9001, forbid_most),
    "sample_min_p": seeded(check_sample, MIN_P, 11),
    "sample_last_resorts_in_float32": seeded(
        check_sample, [*EVERY_WAY, *[(80.0, 0, 1.0, 0.6)] * 4], 4001, last_resorts, torch.float32
    ),
    "sample_and_score_broken_logits": seeded(check_broken_logits),
    "adjust_edits_and_masks": seeded(check_adjust, 301, [305, 0, 40, 0, 305], [1, 0, -1, -1, 1]),
    "adjust_many_entries": seeded(check_adjust, 20000, [1, 19000], [0, -1]),
    "adjust_nothing": seeded(check_adjust, 31, [0, 0], [-1, -1]),
    "score_large_vocabulary": seeded(check_score, 2, 20011, 20),
    "score_given_tokens_alone": seeded(check_score, 6, 1003, 0),
    "score_ties": seeded(check_score, 1, 5000, 12, torch.round),
    "score_zeros_of_either_sign": seeded(check_score, 1, 300, 5, lambda logits: logits * 0),
    "score_the_whole_vocabulary": seeded(check_score, 2, 7, 7),
    "score_rising_logits": seeded(check_score, 1, 2100, 5, lambda logits: logits.sort().values * 100),
    "score_more_than_are_allowed": seeded(check_score, 1, 4001, 6, last_resorts, torch.float32),
}
