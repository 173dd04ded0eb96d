"""The model of a chaos run, its seeded requests, and a client that asks each once and never retries."""

import asyncio
import random
from dataclasses import dataclass
from pathlib import Path

import httpx
from transformers import AutoTokenizer

from tests.families import save_family
from tests.gateway.reading import captured, choices, events

VOCABULARY = 512  # so that the cores go to restarting workers, and not to logits
CAPTURES = ("dsa_topk_indices", "routed_experts")
KINDS = ("plain", "sampled", "schema", "choices", "captures")
# The caches are small enough that pages are evicted, so that room which is freed too early gets overwritten.
FLAGS = [
    *("--dtype", "float32", "--max-model-len", "2048", "--max-num-batched-tokens", "128"),
    *("--kv-cache-size", "24MiB", "--host-cache-size", "16MiB"),
    *(f"--enable-return-{kind.replace('_', '-')}" for kind in CAPTURES),
]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "colour": {"enum": ["red", "green", "blue"]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "maxItems": 6},
        "sold": {"type": "boolean"},
    },
    "required": ["name", "colour", "sizes", "sold"],
    "additionalProperties": False,
}


def save_model(folder):
    """A tiny DeepSeek V3.2, which has both kinds of capture. Many of its tokens are parts of characters."""
    # A padding token's embedding is zero, so all its index scores would tie.
    model = save_family(folder, "deepseek_v32", 64, pad_token_id=None, vocab_size=VOCABULARY)
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokenizer = AutoTokenizer.from_pretrained(folder).train_new_from_iterator([text], VOCABULARY, show_progress=False)
    tokenizer.save_pretrained(folder)
    return model


def bodies(seed, count):
    """The kinds take turns, and each sometimes has the options of the others too."""
    rng = random.Random(seed)

    def tokens(length):
        return rng.choices(range(20, VOCABULARY), k=length)

    prefixes = [tokens(rng.randint(40, 200)) for _ in range(8)]
    made = []
    for number in range(count):
        kind = KINDS[number % len(KINDS)]
        has = {kind} | {other for other in KINDS if kind != "plain" and rng.random() < 0.15}
        prompt = rng.choice([[], rng.choice(prefixes)]) + tokens(rng.randint(1, rng.choice([15, 100, 400])))
        body = {"prompt": prompt, "max_tokens": rng.randint(1, 160), "temperature": 0, "return_token_ids": True}
        if has & {"sampled", "choices"}:
            body |= {"temperature": rng.choice([0.7, 1.0]), "seed": rng.getrandbits(62)}
            body |= {"frequency_penalty": rng.choice([0, 0.5])}
        if "schema" in has:
            body |= {"response_format": {"type": "json_schema", "json_schema": {"name": "item", "schema": SCHEMA}}}
            body |= {"max_tokens": 200}
        if "choices" in has:
            body |= {"n": rng.randint(2, 4)}
        if "captures" in has:
            body |= {f"return_{capture}": True for capture in CAPTURES}
        if rng.random() < 0.6:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        made.append(body)
    return made


@dataclass
class Answer:
    choices: list  # each has its `token_ids`, `text` and `finish_reason`
    usage: dict
    rows: dict  # for each kind of capture, an array for each choice

    @staticmethod
    def read(body, response):
        assert response.status_code == 200, f"{response.status_code}: {response.text}"
        last = events(response)[-1] if body.get("stream") else response.json()
        assert "error" not in last, last
        asked = [kind for kind in CAPTURES if body.get(f"return_{kind}")]
        rows = {kind: [rows for _, rows in captured(response, kind)] for kind in asked}
        return Answer(choices(response), last["usage"], rows)


class Client:
    """Sends the bodies in order. If more are wanted it starts over, with a salt that makes the cache cold again."""

    def __init__(self, http, name, bodies):
        self.open = set()  # request ids
        self.before_first_token = set()  # those of them that are streamed and have had no token
        self.sent = []  # the id, the body's number, and a task that gives an `Answer`
        self._http, self._name, self._bodies = http, name, bodies

    def send(self):
        lap, number = divmod(len(self.sent), len(self._bodies))
        request_id = f"{self._name}-{len(self.sent)}"
        body = self._bodies[number] | {"cache_salt": f"{self._name}-{lap}"}
        task = asyncio.create_task(self._ask(request_id, body))
        self.sent.append((request_id, number, task))
        return task

    async def finish(self, at_once=16):
        """Send the bodies that are left, and return every answer or what went wrong."""

        async def keep_sending():
            while len(self.sent) < len(self._bodies):
                await asyncio.wait([self.send()])

        await asyncio.gather(*(keep_sending() for _ in range(at_once)))
        return await asyncio.gather(*(task for *_, task in self.sent), return_exceptions=True)

    async def _ask(self, request_id, body):
        self.open.add(request_id)
        if body.get("stream"):
            self.before_first_token.add(request_id)
        try:
            pieces, headers = [], {"X-Request-Id": request_id}
            # Keep-alive comments would hold off the client's own timeout for ever.
            async with (
                asyncio.timeout(self._http.timeout.read),
                self._http.stream("POST", "/v1/completions", json=body, headers=headers) as response,
            ):
                async for piece in response.aiter_bytes():
                    pieces.append(piece)
                    if b"data:" in piece:
                        self.before_first_token.discard(request_id)
        finally:
            self.open.discard(request_id)
            self.before_first_token.discard(request_id)
        whole = httpx.Response(response.status_code, headers=response.headers, content=b"".join(pieces))
        return Answer.read(body, whole)
