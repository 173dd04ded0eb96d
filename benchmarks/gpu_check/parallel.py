"""Serves tiny models from real fleets of two GPUs to a worker, and compares their answers with those of one GPU."""

from __future__ import annotations

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.gpu_check.bench import Bench
from benchmarks.servers import Kvferry
from tests.families import family_config
from tests.tiny_models import TINY, prompt_of

_VOCABULARY = 512
_TENSOR_PARALLEL = "--tensor-parallel-size 2"
_DP_ATTENTION = f"{_TENSOR_PARALLEL} --enable-dp-attention"
# One worker to a fleet, so that two GPUs are enough. In float32 the order of sums changes no greedy token.
_COMMON = "--prefill 0 --dtype float32 --max-model-len 512 --max-num-batched-tokens 64 --max-num-seqs 8"
_CACHES = "--kv-cache-size 64MiB --host-cache-size 64MiB"
_WAYS = {"gpt-oss": [_TENSOR_PARALLEL], "deepseek_v32": [_TENSOR_PARALLEL, _DP_ATTENTION]}


def run(bench: Bench) -> None:
    gpus = 0 if bench.scale.interpreted else torch.cuda.device_count()
    if gpus < 2:
        bench.omit("tensor parallelism and data-parallel attention", f"they need 2 GPUs, and this run has {gpus}")
    else:
        compare(bench, "cuda")


def compare(bench: Bench, device: str) -> None:
    for family, ways in _WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            _save_model(Path(folder), family)
            wanted = _answers(folder, f"--device {device}")
            for flags in ways:
                with bench.checking(f"a tiny {family} with {flags} matches one device"):
                    found = _answers(folder, f"--device {device} {flags}")
                    assert found == wanted, f"the tokens are {found}, not {wanted}"


def _save_model(folder: Path, family: str) -> None:
    torch.manual_seed(0)
    model_type, fields = family_config(family, 32)
    sizes = {"vocab_size": _VOCABULARY, "intermediate_size": 128, "moe_intermediate_size": 64}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | fields | sizes)).save_pretrained(folder)
    words = models.WordLevel({f"w{token}": token for token in range(_VOCABULARY)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w2").save_pretrained(folder)


def _answers(folder: str, flags: str) -> list[list[int]]:
    """First a lone request, which leaves a data-parallel rank idle; then an uneven batch, with that one cached."""
    prompts = [prompt_of(length, length) for length in (200, 3, 20, 70, 130)]
    with Kvferry(folder, *f"{_COMMON} {_CACHES} {flags}".split()) as fleet, ThreadPoolExecutor(len(prompts)) as pool:
        complete = partial(_complete, fleet, folder)
        return [complete(prompts[0]), *pool.map(complete, prompts)]


def _complete(fleet: Kvferry, model: str, prompt: list[int]) -> list[int]:
    options = {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    with closing(HTTPConnection("127.0.0.1", fleet.port, timeout=180)) as connection:
        body = json.dumps({"model": model, "prompt": prompt, **options})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    assert "choices" in reply, f"{reply}\n{fleet.log()[-4000:]}"
    return reply["choices"][0]["token_ids"]
