import asyncio
import socket
from collections import Counter

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvferry_gateway import fleet
from kvferry_protocol.directory import Publisher
from kvferry_protocol.errors import SetupError
from kvferry_protocol.keys import page_id, page_keys, root_key
from kvferry_protocol.messages import Failed, Fill, Generate, Source, Status
from tests.gateway.waiting import until
from tests.redis_server import RedisServer

PREFIX = list(range(100, 2148))


@pytest.fixture
async def dns(monkeypatch):
    """The addresses of the name `workers.test`."""
    addresses = []
    loop = asyncio.get_running_loop()
    lookup = loop.getaddrinfo

    async def getaddrinfo(host, port, **options):
        if host != "workers.test":
            return await lookup(host, port, **options)
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in addresses]

    monkeypatch.setattr(loop, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(fleet, "RESOLVE_SECONDS", 0.02)
    return addresses


async def test_workers_come_and_go_with_dns(start_gateway, start_worker, decode, dns):
    gateway = await start_gateway(workers=[f"workers.test:{decode.port}"])
    assert (await gateway.http.get("/health")).status_code == 503
    assert (await gateway.http.get("/fleet")).json()["workers"] == []

    second = await start_worker("decode", "127.0.0.2", decode.port)
    dns += ["127.0.0.1", "127.0.0.2"]
    await gateway.sees(decode, second)
    assert (await gateway.http.get("/health")).status_code == 200

    dns.remove("127.0.0.1")
    await until(lambda: len(gateway.service.fleet.able("decode")) == 1)
    await asyncio.gather(*(gateway.complete("a") for _ in range(4)))
    assert (len(decode.got(Generate)), len(second.got(Generate))) == (0, 4)

    dns.clear()  # DNS itself fails
    await until(lambda: len(gateway.service.fleet.able("decode")) == 2)
    assert (await gateway.complete("a")).status_code == 200


async def test_a_worker_with_two_addresses_counts_once(start_gateway, start_worker, decode):
    twin = await start_worker("decode")
    twin.announce = decode.announce
    gateway = await start_gateway(decode, twin)
    await gateway.complete("a")
    [used] = [worker for worker in (decode, twin) if worker.received]
    used.die()
    assert (await gateway.complete("a")).status_code == 200
    assert all(len(worker.got(Generate)) == 1 for worker in (decode, twin))


async def test_a_worker_with_another_secret_is_not_used_and_the_log_says_why(start_gateway, start_worker, caplog):
    stranger = await start_worker("decode", secret="another")
    gateway = await start_gateway(workers=[stranger.address])
    await until(lambda: "different fleet secret" in caplog.text)
    assert (await gateway.http.get("/health")).status_code == 503


async def test_a_worker_of_a_model_with_another_tokenizer_is_not_used(start_gateway, start_worker, caplog):
    stranger = await start_worker("decode", text_digest="another")
    gateway = await start_gateway(workers=[stranger.address])
    await until(lambda: "another tokenizer" in caplog.text)
    assert (await gateway.http.get("/health")).status_code == 503


async def test_prefill_alone_is_not_healthy(start_gateway, prefill):
    assert (await (await start_gateway(prefill)).http.get("/health")).status_code == 503


async def test_a_restarted_worker_is_believed_to_hold_nothing(start_gateway, start_worker, prefill, decode):
    gateway = await start_gateway(prefill, decode)
    await gateway.complete(PREFIX)
    decode.die()
    restarted = await start_worker("decode", port=decode.port)
    await gateway.sees(prefill, restarted)
    await gateway.complete(PREFIX)
    assert restarted.got(Generate)[0].source.worker_id == prefill.id


async def test_without_redis_a_chat_returns_to_the_worker_that_has_its_last_answer(start_gateway, start_worker):
    workers = [await start_worker("decode") for _ in range(3)]
    gateway = await start_gateway(*workers)
    prompts = [[first] * (first + 17) for first in range(12)]
    answers = [await gateway.complete(prompt, max_tokens=40, return_token_ids=True) for prompt in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        await gateway.complete([*prompt, *answer.json()["choices"][0]["token_ids"], 9])
    firsts = [Counter(request.tokens[0] for request in worker.got(Generate)) for worker in workers]
    assert [count for counts in firsts for count in counts.values()] == [2] * 12
    assert sum(map(bool, firsts)) > 1


@pytest.mark.parametrize("prefill_refuses", [False, True])
async def test_prefill_fetches_the_last_turn_from_the_worker_that_answered(
    start_gateway, prefill, decode, prefill_refuses
):
    gateway = await start_gateway(prefill, decode, disaggregate="always")
    answer = await gateway.complete(PREFIX[:64], max_tokens=100, return_token_ids=True)
    if prefill_refuses:
        prefill.instead = lambda request: [Failed(request.id, "too_long", "no room")]
    await gateway.complete([*PREFIX[:64], *answer.json()["choices"][0]["token_ids"], *[9] * 50])
    assert [fill.source for fill in prefill.got(Fill)] == [None, Source(decode.id, "127.0.0.1", decode.port, 10)]
    filler = Source(prefill.id, "127.0.0.1", prefill.port)
    assert decode.got(Generate)[1].source == (None if prefill_refuses else filler)


@pytest.mark.parametrize("policy", ["cache-aware", "round-robin"])
async def test_a_free_worker_fetches_from_a_busy_one_unless_they_take_turns(start_gateway, start_worker, policy):
    workers = [await start_worker("decode") for _ in range(2)]
    gateway = await start_gateway(*workers, routing_policy=policy)
    await gateway.complete(PREFIX)
    busy, free = sorted(workers, key=lambda worker: not worker.received)
    busy.report(queued_tokens=50_000)
    await until(lambda: gateway.service.fleet.workers[busy.id].status.queued_tokens)
    await gateway.complete([*PREFIX, 5])
    holder = Source(busy.id, "127.0.0.1", busy.port, 128)
    assert free.got(Generate)[0].source == (holder if policy == "cache-aware" else None)


async def test_a_burst_on_a_new_prefix_goes_to_one_prefill_worker(start_gateway, start_worker):
    workers = [await start_worker(role) for role in ("prefill", "prefill", "decode", "decode")]
    for worker in workers:
        worker.pause_after = 0
    gateway = await start_gateway(*workers)
    requests = [asyncio.create_task(gateway.complete(PREFIX + [number] * 32)) for number in range(16)]
    await until(lambda: sum(len(worker.got(Generate)) for worker in workers) == 16)
    assert sorted(len(worker.got(Fill)) for worker in workers[:2]) == [0, 16]
    assert all(request.source for worker in workers for request in worker.got(Generate))
    for request in requests:
        request.cancel()


async def test_requests_follow_what_workers_publish_in_redis(start_gateway, start_worker, decode):
    holder = await start_worker("decode")
    with RedisServer() as redis:
        gateway = await start_gateway(decode, holder, redis_url=redis.url)
        await gateway.complete("a")
        [salt] = {request.salt for worker in (decode, holder) for request in worker.got(Generate)}
        pages = [page_id(key, 0) for key in page_keys(root_key("weights-a", salt), PREFIX, 16)]
        publisher = Publisher(redis.url, holder.id, lambda: [(page, "device") for page in pages])
        publishing = asyncio.create_task(publisher.run())
        index = gateway.service.fleet.workers[holder.id].index
        await until(lambda: index.published_pages == 128)

        holder.report(running=2)
        await until(lambda: gateway.service.fleet.workers[holder.id].status.running)
        await gateway.complete(PREFIX, max_tokens=1)
        assert holder.got(Generate)[-1].tokens == PREFIX

        while pages:
            publisher.placed(pages.pop(), None)
        await until(lambda: index.published_pages == 0)
        await gateway.complete(PREFIX)
        assert decode.got(Generate)[-1].tokens == PREFIX

        publishing.cancel()
    assert (await gateway.complete("Redis is gone")).status_code == 200


async def test_fleet_and_metrics_show_what_workers_report(gateway, decode):
    decode.resumed_tokens = 16
    await gateway.complete(PREFIX[:20], max_tokens=5)
    await gateway.complete("")
    decode.report(running=3, kv_bytes_received=4096)
    await until(lambda: gateway.service.fleet.workers[decode.id].status.running)

    [worker] = (await gateway.http.get("/fleet")).json()["workers"]
    assert (worker["id"], worker["role"], worker["transport"]) == (decode.id, "decode", "tcp")
    assert msgspec.convert(worker, Status) == decode.status

    families = text_string_to_metric_families((await gateway.http.get("/metrics")).text)
    values = {sample.name.removeprefix("kvferry:"): sample.value for family in families for sample in family.samples}
    expected = {
        "num_requests_running": 3,
        "kv_received_bytes_total": 4096,
        "prompt_tokens_total": 20,
        "prompt_tokens_cached_total": 16,
        "generation_tokens_total": 5,
        "request_success_total": 1,
        "request_failure_total": 1,
        "time_to_first_token_seconds_count": 1,
    }
    assert {name: values[name] for name in expected} == expected


def test_addresses_are_host_and_port():
    assert fleet.parse_address("smol-decode.default.svc:8100") == ("smol-decode.default.svc", 8100)
    assert fleet.parse_address("[::1]:8100") == ("::1", 8100)
    for text in ("host", ":8100", "host:port", "host:70000", "http://host:8100", "a..b:8100"):
        with pytest.raises(SetupError, match="HOST:PORT"):
            fleet.parse_address(text)
