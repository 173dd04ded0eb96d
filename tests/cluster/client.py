"""A service's users: requests through the Ingress that are never retried, each held to its undisturbed answer."""

import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INGRESS = "http://127.0.0.1:8080"  # in the cluster's own network namespace

# Several pages of prompt, so that there is KV to hand over.
_NOTES = " ".join(f"Ferry number {number} leaves from the north quay." for number in range(3))
QUESTIONS = {
    "capital": ("What is the capital of France?", 12),
    "ferry": ("What is a ferry?", 16),
    "tides": ("Why are there tides?", 16),
    "long": ("Write the history of a harbour town, chapter by chapter.", 1000),
}
SHORT = ("capital", "ferry", "tides")


def say(text):
    """Scenarios run side by side, each on a thread that has its name."""
    print(f"{time.strftime('%X')} {threading.current_thread().name}: {text}\n", end="")


@dataclass
class Answer:
    question: str
    text: str = ""
    usage: dict | None = None
    arrivals: list[float] = field(default_factory=list)  # seconds from the request to each piece

    @property
    def longest_wait(self):
        return max(later - earlier for earlier, later in zip([0, *self.arrivals], self.arrivals, strict=False))


class Client:
    def __init__(self, host, key, expected):
        self.key = key
        self.expected = expected  # the undisturbed text, by question
        self._http = httpx.Client(base_url=INGRESS, headers={"Host": host}, trust_env=False, timeout=600)

    def get(self, path, key=None):
        return self._http.get(path, headers=self._bearer(key or self.key))

    def anonymous(self, path):
        return self._http.get(path)

    def workers(self, role=None):
        response = self.get("/fleet").raise_for_status()
        return [worker for worker in response.json()["workers"] if role in (None, worker["role"])]

    def ask(self, answer, stream=True):
        """Fills `answer` as it comes, and raises unless it is whole and, where that is known, the undisturbed one."""
        content, tokens = QUESTIONS[answer.question]
        body = {
            "model": MODEL,
            "messages": [{"role": "system", "content": _NOTES}, {"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": tokens,
            "ignore_eos": True,
            "frequency_penalty": 1,  # Drafts would hurry a long answer that repeats itself to its end.
            "cache_salt": uuid.uuid4().hex,  # Every prompt is cold, so every request needs both phases.
        }
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        started = time.monotonic()
        with self._http.stream("POST", "/v1/chat/completions", json=body, headers=self._bearer(self.key)) as response:
            assert response.status_code == 200, f"{response.status_code}: {response.read().decode()}"
            for event in _events(response) if stream else [json.loads(response.read())]:
                assert "error" not in event, event["error"]
                answer.usage = event.get("usage")
                for choice in event["choices"]:
                    if piece := choice["delta" if stream else "message"].get("content"):
                        answer.text += piece
                        answer.arrivals.append(time.monotonic() - started)
        assert answer.usage and answer.usage["completion_tokens"] == tokens, f"not whole: {answer.usage}"
        expected = self.expected.get(answer.question, answer.text)
        assert answer.text == expected, f"{answer.text!r} is not the undisturbed {expected!r}"
        return answer

    def begin(self, question, stream=True):
        """An answer that is being filled in the background, and the future of its check."""
        answer, pool = Answer(question), ThreadPoolExecutor(1)
        future = pool.submit(self.ask, answer, stream)
        pool.shutdown(wait=False)
        return answer, future

    @staticmethod
    def _bearer(key):
        return {"Authorization": f"Bearer {key}"}


def _events(response):
    for line in response.iter_lines():
        if line == "data: [DONE]":
            return
        if line.startswith("data: "):
            yield json.loads(line.removeprefix("data: "))
    raise AssertionError("the stream was cut before [DONE]")


class Traffic:
    """Two users who stream answers one after another while the block runs. Leaving it raises if any was lost."""

    def __init__(self, client):
        self._client = client
        self._stop = threading.Event()
        self._users = [threading.Thread(target=self._use, args=[turn], daemon=True) for turn in range(2)]
        self.answers = []
        self._lost = []

    def __enter__(self):
        for user in self._users:
            user.start()
        return self

    def __exit__(self, failure, *_):
        self._stop.set()
        if not failure:
            for user in self._users:
                user.join()
        wait = max((answer.longest_wait for answer in self.answers), default=0)
        say(f"{len(self.answers)} answers, {len(self._lost)} lost; longest wait for a token {wait:.1f} s")
        if not failure:
            assert self.answers and not self._lost, "\n".join(self._lost[:10])

    def _use(self, turn):
        while True:
            turn += 1
            try:
                self.answers.append(self._client.ask(Answer(SHORT[turn % len(SHORT)])))
            except (AssertionError, httpx.HTTPError) as error:
                self._lost.append(f"{time.strftime('%X')} {error!r}")
            if self._stop.wait(1):
                return
