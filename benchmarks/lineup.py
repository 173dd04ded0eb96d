"""Which servers run a row of the comparison, and at which settings.

Servers that are slow to start are launched once and kept. llama.cpp starts in a moment, so each row gets one that is
sized for it. A server that does not start fails its own cells, and no others.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp
import psutil
from transformers import AutoConfig, AutoTokenizer

from benchmarks.client import BenchmarkError, Client
from benchmarks.gguf_file import write_gguf
from benchmarks.results import FLEETS, LLAMA, SPLIT, VLLM, WHOLE
from benchmarks.rows import LENGTHS, Row, Turn, warm_up
from benchmarks.servers import Kvferry, LlamaCpp, Server, Vllm, find_llama_server
from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import ModelSettings

FAILURES = BenchmarkError, aiohttp.ClientError, OSError, psutil.Error
SAMPLE_PROMPT = "The three largest cities in France are"
_VLLM_KV_TOKENS = 32768  # more than any row needs
_VLLM_NGRAM = {"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
_LLAMA_FLAGS = {
    "speculating peers": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 12",
    "short steps": "-b 256 -ub 256",
}
Entrants = dict[str, Turn | str]  # by server: ready for its turn, or why it is not


class Lineup:
    def __init__(self, options: argparse.Namespace, session: aiohttp.ClientSession, stack: ExitStack) -> None:
        self._options, self._session, self._stack = options, session, stack
        self._lengths = LENGTHS[options.lengths]
        self._llama = options.llama and find_llama_server(options.llama)
        self._folder = model_folder(ModelSettings(model=options.model), weights=True)
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.dir)))
        self._gguf = options.gguf or self._scratch / "model.gguf"
        config, tokenizer = AutoConfig.from_pretrained(self._folder), AutoTokenizer.from_pretrained(self._folder)
        self._token_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        self._render: Callable = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
        self.kept: dict[str, Entrants] = {"usual": {}, "short of memory": {}, "speculating peers": {}}
        self.start_seconds: dict[str, float] = {}
        self.samples: dict[str, str] = {}

    async def start(self, rows: Sequence[Row]) -> None:
        """The launches that are timed come last, one at a time. vLLM's is too slow to be given the machine."""
        options, setups, memory = self._options, {row.setup for row in rows}, self._lengths.chat_memory
        vllm = partial(Vllm, options.vllm, options.model)
        untimed: dict[tuple[str, str], Callable[[], Server]] = {}
        if options.vllm and setups - {"short of memory", "speculating peers"}:
            untimed["usual", VLLM] = partial(vllm, _VLLM_KV_TOKENS, self._token_bytes)
        if options.vllm and options.vllm_ngram and "speculating peers" in setups:
            flags = "--speculative-config", json.dumps(_VLLM_NGRAM)
            untimed["speculating peers", VLLM] = partial(vllm, _VLLM_KV_TOKENS, self._token_bytes, *flags)
        if "short of memory" in setups:
            untimed["short of memory", SPLIT] = partial(self._short_fleet, prefill=1)
            untimed["short of memory", WHOLE] = partial(self._short_fleet, prefill=0)
            if options.vllm:
                untimed["short of memory", VLLM] = partial(vllm, memory, self._token_bytes)
        launches = [self._keep(setup, name, launch) for (setup, name), launch in untimed.items()]
        if self._llama and not options.gguf:
            launches.append(asyncio.to_thread(write_gguf, self._folder, self._gguf))
        await asyncio.gather(*launches)
        await self._keep("usual", SPLIT, partial(Kvferry, options.model))
        await self._keep("usual", WHOLE, partial(Kvferry, options.model, "--prefill", 0))
        if self._llama:
            await self._keep("usual", LLAMA, partial(LlamaCpp, self._llama, self._gguf, slots=4))

    @asynccontextmanager
    async def entrants(self, row: Row) -> AsyncIterator[Entrants]:
        kept = self.kept.get(row.setup, self.kept["usual"])
        fleets = {name: kept.get(name) or self.kept["usual"][name] for name in FLEETS}
        with ExitStack() as stack:
            peers: Entrants = {}
            if self._llama:
                # Its cache in RAM would count as KV memory where that is short, and elsewhere only costs it copies.
                flags = "--cache-ram", 0, "--slot-save-path", self._scratch, *_LLAMA_FLAGS.get(row.setup, "").split()
                sized = partial(LlamaCpp, slots=row.slots, slot_tokens=row.slot_tokens + 1)
                peers[LLAMA] = await self._launch(LLAMA, partial(sized, self._llama, self._gguf, *flags), stack)
            if VLLM in kept:
                peers[VLLM] = kept[VLLM]
            yield fleets | peers

    def servers(self) -> list[Server]:
        turns = [turn for entrants in self.kept.values() for turn in entrants.values() if isinstance(turn, Turn)]
        return [turn.server for turn in turns if turn.server.process.poll() is None]

    def _short_fleet(self, prefill: int) -> Server:
        """The workers divide the memory evenly, and each gives some of its part to its host cache."""
        part, host = self._lengths.chat_memory // (1 + prefill), self._lengths.chat // 4
        sizes = "--kv-cache-size", (part - host) * self._token_bytes, "--host-cache-size", host * self._token_bytes
        disk = self._scratch / f"disk-{prefill}"
        return Kvferry(self._options.model, "--prefill", prefill, *sizes, "--disk-cache-dir", disk)

    async def _keep(self, setup: str, name: str, launch: Callable[[], Server]) -> None:
        print(f"Starting {name} ({setup})", file=sys.stderr)
        self.kept[setup][name] = await self._launch(name, launch, self._stack, timed=setup == "usual")

    async def _launch(
        self, name: str, launch: Callable[[], Server], stack: ExitStack, timed: bool = False
    ) -> Turn | str:
        try:
            server = launch()
            stack.callback(server.stop)
            await asyncio.to_thread(server.__enter__)
            client = await Client.connect(self._session, server.url)
            if timed:
                await client.complete("Hello", 1)
                self.start_seconds[name] = time.perf_counter() - server.launched
                self.samples[name] = (await client.complete(SAMPLE_PROMPT, 8)).text
            turn = Turn(server, client, random.Random("warm-up"), self._lengths, self._render)
            await warm_up(turn)
        except FAILURES as error:
            print(f"{name} did not start: {error}", file=sys.stderr)
            return "it did not start"
        return turn
