"""The client's half of tests/cluster/e2e: check_service.py URL HOST MODEL, with the API key on stdin."""

import sys
import time

import httpx
import openai

url, host, model = sys.argv[1:]
key = sys.stdin.read()
anonymous = httpx.Client(base_url=url, headers={"Host": host}, trust_env=False)
client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, default_headers={"Host": host}, max_retries=0)


def await_fleet(wanted):
    deadline = time.monotonic() + 60
    while True:
        response = anonymous.get("/fleet", headers={"Authorization": f"Bearer {key}"})
        if response.is_success and wanted(workers := response.json()["workers"]):
            return workers
        assert time.monotonic() < deadline, f"/fleet still answers {response.status_code}: {response.text}"
        time.sleep(0.2)


def total(workers, role, field):
    return sum(worker[field] for worker in workers if worker["role"] == role)


# The Ingress takes the gateways in turn, and each learns of the workers by itself.
for _ in range(4):
    await_fleet(lambda workers: sorted(worker["role"] for worker in workers) == ["decode", "decode", "prefill"])
assert anonymous.get("/v1/models").status_code == 401
assert anonymous.get("/metrics").status_code == 404
assert [card.id for card in client.models.list()] == [model]

notes = " ".join(f"Ferry number {number} leaves from the north quay." for number in range(40))
started = time.monotonic()
stream = client.chat.completions.create(
    model=model,
    messages=[{"role": "system", "content": notes}, {"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_tokens=32,
    stream=True,
    stream_options={"include_usage": True},
)
chunks = [(time.monotonic() - started, chunk) for chunk in stream]
pieces = [(at, chunk.choices[0].delta.content) for at, chunk in chunks if chunk.choices]
pieces = [(at, text) for at, text in pieces if text]
answer, usage = "".join(text for _, text in pieces), chunks[-1][1].usage
print(f"{answer!r}\ncame in {len(pieces)} pieces, from {pieces[0][0]:.2f} s to {pieces[-1][0]:.2f} s")
assert "Paris" in answer and len(pieces) > 1

workers = await_fleet(
    lambda workers: (
        total(workers, "decode", "kv_bytes_received")
        and total(workers, "prefill", "published_pages")  # these reach a gateway only through Redis
        and not any(worker["running"] or worker["pinned_pages"] for worker in workers)
    )
)
for worker in workers:
    print({field: worker[field] for field in ("role", "host", "prompt_tokens_computed", "kv_bytes_received")})
assert len({worker["host"] for worker in workers}) == 3
by_prefill, by_decode = (total(workers, role, "prompt_tokens_computed") for role in ("prefill", "decode"))
assert by_prefill + by_decode == usage.prompt_tokens and by_decode <= workers[0]["page_size"]
