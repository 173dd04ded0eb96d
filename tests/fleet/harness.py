"""A real fleet for tests, and the oracle for its answers.

with Fleet(folder, "--dtype", "float32", "--disaggregate", "always") as fleet:
    answer = fleet.complete(prompt_of(100), max_tokens=8)
    assert_greedy(reference, answer)
    assert fleet.work()["decode"]["kv_bytes_received"] > 0
"""

import json
import os
import random
import shutil
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import openai
import pytest

from benchmarks.servers import KVFERRY, Kvferry, Server, free_port
from benchmarks.workloads import random_prompt
from tests.tiny_models import worst_shortfall

PAGE = 16
EOS = 2
MAX_MODEL_LEN = 4000  # these two are of the shared fleet
DEFAULT_TOP_K = 3
COUNTERS = (
    "prompt_tokens_computed",
    "generation_tokens",
    "preemptions",
    "kv_bytes_sent",
    "kv_bytes_received",
    "fetch_failures",
)

needs_redis = pytest.mark.skipif(
    not (shutil.which("redis-server") or shutil.which("valkey-server")), reason="Redis is not installed"
)


def prompt_of(tokens, seed=None):
    """Text of exactly so many tokens. It is the same in every run of a test, and differs between tests."""
    return random_prompt(random.Random(f"{os.environ['PYTEST_CURRENT_TEST']}/{seed}"), tokens)


def eventually(check, seconds=90):
    """Poll until `check` returns something true, and return that. The limit only keeps a fault from hanging the run."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@dataclass
class Answer:
    prompt_ids: list[int]
    token_ids: list[int]
    text: str
    cached_tokens: int
    finish_reason: str


def assert_greedy(reference, answer, tolerance=0.0):
    """Check that transformers would have made the same tokens, or ones within `tolerance` of its best logits."""
    assert answer.token_ids
    assert worst_shortfall(reference, answer.prompt_ids, answer.token_ids) <= tolerance


class Fleet(Kvferry):
    """`kvferry serve MODEL FLAGS...`, spoken to through the `openai` client."""

    def __init__(self, model, *flags, env=None):
        super().__init__(model, *flags, env=env)
        self.model = str(model)
        self._counted = defaultdict(Counter)
        self._received = []

    @cached_property
    def client(self):
        """It checks every reply and event against its types, which come from OpenAI's specification."""
        options = {"api_key": "none", "max_retries": 0, "timeout": 240, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", **options)

    def complete(self, prompt, max_tokens, **options):
        extra = {"return_token_ids": True, "ignore_eos": True}
        reply = self.client.completions.create(
            model=self.model, prompt=prompt, max_tokens=max_tokens, temperature=0, extra_body=extra, **options
        )
        choice = reply.choices[0]
        assert len(choice.token_ids) == max_tokens
        return self._answer(reply, choice.prompt_token_ids, choice.text)

    def chat(self, messages, max_tokens):
        reply = self.client.chat.completions.create(
            model=self.model,
            messages=messages,
            max_tokens=max_tokens,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
        return self._answer(reply, reply.prompt_token_ids, reply.choices[0].message.content)

    def events(self, prompt, max_tokens, **options):
        """The choices of a greedy stream, event by event. An error event or a cut stream raises."""
        extra = {"return_token_ids": True, "ignore_eos": True}
        request = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **options}
        with self.client.completions.with_streaming_response.create(**request, stream=True, extra_body=extra) as reply:
            lines = (line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: "))
            while (line := next(lines)) != "[DONE]":
                yield json.loads(line)["choices"][0]

    def successor(self, old, api_key=None):
        """Wait for the worker that the launcher starts on the port of `old`, an entry of /fleet."""

        def found():
            return [new for new in self.workers(api_key) if new["port"] == old["port"] and new["id"] != old["id"]]

        return eventually(found)[0]

    def received(self, tokens):
        """Tell `work` of generated tokens that came by another way than `complete` or `chat`."""
        self._received.append(tokens)

    def work(self):
        """Wait until the fleet is idle with no page pinned, and return by role what it did since the last call."""
        received = sum(self._received)
        self._received.clear()

        def settled():
            workers = self.workers()
            work = defaultdict(Counter)
            for worker in workers:
                for name in COUNTERS:
                    work[worker["role"]][name] += worker[name] - self._counted[worker["id"]][name]
            busy = any(worker["running"] or worker["waiting"] or worker["pinned_pages"] for worker in workers)
            # A status that has not counted the tokens that we hold is an old one, however idle it looks.
            return None if busy or work["decode"]["generation_tokens"] < received else (workers, work)

        workers, work = eventually(settled)
        self._counted.update({worker["id"]: worker for worker in workers})
        return work

    def member(self, command, port=None):
        """The process that runs `kvferry COMMAND`: the first of them, or the one on `port`."""
        alike = (process for process in self.processes()[0].children() if command in process.cmdline())
        return next(process for process in alike if port is None or process.environ()["KVFERRY_PORT"] == str(port))

    def _answer(self, reply, prompt_ids, text):
        choice, usage = reply.choices[0], reply.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt_ids), len(choice.token_ids))
        cached = usage.prompt_tokens_details.cached_tokens
        self.received(usage.completion_tokens)
        return Answer(prompt_ids, choice.token_ids, text, cached, choice.finish_reason)


class Gateway(Fleet):
    """Another gateway with the settings of a fleet's own, started by hand for the workers on `ports`."""

    def __init__(self, fleet, ports):
        self._ports, port = ports, free_port()
        workers = {"KVFERRY_WORKERS": " ".join(f"127.0.0.1:{port}" for port in ports)}
        Server.__init__(self, [*KVFERRY, "gateway", "--port", port], port, fleet.member("gateway").environ() | workers)
        self.model = fleet.model
        self._counted = defaultdict(Counter)
        self._received = []

    def _is_ready(self):
        return Server._is_ready(self) and len(self.workers()) == len(self._ports)
