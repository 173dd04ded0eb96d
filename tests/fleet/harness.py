"""A real fleet for tests, and the oracle for its answers.

with Fleet(folder, "--dtype", "float32", "--disaggregate", "always") as fleet:
    answer = fleet.complete(prompt_of(100), max_tokens=8)
    assert_greedy(reference, answer)
    assert fleet.work()["decode"]["kv_bytes_received"] > 0
"""

import os
import random
import shutil
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import openai
import pytest

from benchmarks.servers import KVFERRY, Kvferry, Server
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

    def member(self, command):
        """The process that runs `kvferry COMMAND`, or the first of them."""
        return next(process for process in self.processes()[1:] if command in process.cmdline())

    def _answer(self, reply, prompt_ids, text):
        choice, usage = reply.choices[0], reply.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt_ids), len(choice.token_ids))
        cached = usage.prompt_tokens_details.cached_tokens
        self.received(usage.completion_tokens)
        return Answer(prompt_ids, choice.token_ids, text, cached, choice.finish_reason)


class Replacement(Server):
    """A worker started by hand on the port of a dead one. `env` is the dead one's environment, changed or not."""

    def __init__(self, fleet, role, env):
        self._fleet = fleet
        self.port = int(env["KVFERRY_PORT"])
        eventually(lambda: self.status() is None)
        super().__init__([*KVFERRY, role], self.port, env)

    def status(self):
        return next((worker for worker in self._fleet.workers() if worker["port"] == self.port), None)

    def _is_ready(self):
        return self.status() is not None
