"""Whether an answer is that of the undisturbed run. Where they part, transformers says whether it was at a near tie."""

import json
from collections import Counter

import jsonschema
import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kvferry_gateway.sampling import later_sampling
from kvferry_kernels.reference import gumbel
from kvferry_protocol.messages import Sampling
from tests.chaos.workload import SCHEMA

TOKEN_TIE = 1e-3
CAPTURE_TIE = 1e-5  # an indexer's scores lie so close together that the bound for tokens would excuse too much


def compare(model, body, expected, got):
    """Raises AssertionError if they differ without excuse. Counts the choices whose tokens, or rows, part at a tie."""
    ties, prompt = Counter(), body["prompt"]
    assert len(got.choices) == body.get("n", 1), f"it has {len(got.choices)} choices"
    for index, (calm, choice) in enumerate(zip(expected.choices, got.choices, strict=True)):
        tokens = choice["token_ids"]
        if (same := parting(model, body, index, calm["token_ids"], tokens)) is None:
            for field in ("token_ids", "text", "finish_reason"):
                assert choice[field] == calm[field], f"choice {index} has {field} {choice[field]}, not {calm[field]}"
        else:
            ties["tokens"] += 1
        if "response_format" in body and choice["finish_reason"] == "stop":
            errors = jsonschema.Draft202012Validator(SCHEMA).iter_errors(json.loads(choice["text"]))
            assert not (broken := [error.message for error in errors]), f"choice {index} breaks its schema: {broken}"

        fed, differing = len(prompt) + len(tokens) - 1, set()
        shared = fed if same is None else len(prompt) + same
        for kind, calm_rows in expected.rows.items():
            rows = got.rows[kind][index]
            assert len(rows) == fed, f"choice {index} has {len(rows)} rows of {kind} for {fed} tokens"
            differing.update(np.flatnonzero((rows[:shared] != calm_rows[index][:shared]).any((1, 2))).tolist())
        if differing:
            gap = _closest_choice(model, (prompt + tokens)[: min(differing) + 1])
            assert gap < CAPTURE_TIE, f"choice {index} differs in rows {sorted(differing)}, first at a gap of {gap:.2g}"
            ties["rows"] += 1

    made = sum(len(choice["token_ids"]) for choice in got.choices)
    counts = [got.usage[f"{part}_tokens"] for part in ("prompt", "completion", "total")]
    assert counts == [len(prompt), made, len(prompt) + made], f"its usage is {got.usage} for {made} tokens"
    assert got.usage["prompt_tokens_details"]["cached_tokens"] <= len(prompt), f"its usage is {got.usage}"
    return ties


def parting(model, body, choice, expected, got):
    """The first place where both have a token and they differ, if any. It must be a near tie."""
    for at, (one, other) in enumerate(zip(expected, got, strict=False)):
        if one != other:
            # Each token was the best that its run's mask allowed, so these two are the ones to compare.
            scores = token_scores(model, body, choice, got[:at])
            gap = abs(scores[one] - scores[other])
            assert gap < TOKEN_TIE, f"choice {choice} parts at token {at}, where the scores differ by {gap:.2g}"
            return at
    return None


@torch.no_grad()
def token_scores(model, body, choice, answer):
    """What the sampler takes the largest of, for the token after `answer`."""
    tokens = body["prompt"] + answer
    scores = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits[0, -1]
    counts = torch.tensor(answer, dtype=torch.long).bincount(minlength=len(scores))
    scores = scores - body.get("frequency_penalty", 0) * counts
    if not body["temperature"]:
        return scores
    seed = later_sampling(Sampling(1, body["seed"]), choice).seed if choice else body["seed"]
    noise = gumbel(torch.tensor(seed), torch.tensor(len(tokens)), torch.arange(len(scores)))
    return scores / body["temperature"] + noise


@torch.no_grad()
def _closest_choice(model, tokens):
    """The least gap on which a router's or an indexer's row for the last of `tokens` depends."""
    gaps = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if function.__name__ == "topk" and arguments[0].shape[:-1].numel() == len(tokens):
                count = result.values.shape[-1]
                ranked = arguments[0].flatten(0, -2)[-1].sort(descending=True).values[: count + 1]
                steps = -ranked.diff()  # experts are given in order, and positions as a set
                gaps.extend((steps if count == model.config.num_experts_per_tok else steps[count - 1 :]).tolist())
            return result

    with Watch():
        model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1)
    return min(gaps)
