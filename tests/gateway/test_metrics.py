"""What the gateway counts, and that the chart's dashboard and alerts ask only for that."""

import asyncio
import hashlib
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvferry_gateway.metrics import Histogram
from kvferry_protocol.messages import Generate, Output, Tokens
from tests.gateway.waiting import until

CHECKOUT = Path(__file__).parents[2]
FILES = CHECKOUT / "charts/kvferry/files"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def scrape(gateway):
    families = text_string_to_metric_families((await gateway.http.get("/metrics")).text)
    return [sample for family in families for sample in family.samples if sample.name.startswith("kvferry:")]


def by(samples, name, label="model_name"):
    sums = defaultdict(float)
    for sample in samples:
        if sample.name == f"kvferry:{name}":
            sums[sample.labels[label]] += sample.value
    return sums


async def label_of(gateway, key):
    return (await gateway.http.get("/fleet", headers=bearer(key))).json()["tenant"]


async def test_a_workers_figures_are_split_by_source_reason_and_tier(start_gateway, start_worker):
    decode = await start_worker("decode", page_bytes=[16], capacity_bytes={"device": 800, "host": 400})
    gateway = await start_gateway(decode)
    decode.report(
        prompt_tokens_by_source={"disk": 32, "computed": 5},
        fetch_failures_by_reason={"timeout": 2},
        cached_bytes={"host": 100},
        transfer_seconds=0.25,
    )
    await until(lambda: gateway.service.fleet.workers[decode.id].status.transfer_seconds)

    samples = await scrape(gateway)
    sources = by(samples, "prompt_tokens_by_source_total", "source")
    assert sources == {"device": 0, "host": 0, "disk": 32, "peer": 0, "computed": 5}
    failures = by(samples, "fetch_failures_total", "reason")
    assert failures.pop("timeout") == 2 and "slab_full" in failures and not any(failures.values())
    assert by(samples, "cache_used_bytes", "tier") == {"device": 0, "host": 100, "disk": 0}
    assert by(samples, "cache_capacity_bytes", "tier") == {"device": 800, "host": 400, "disk": 0}
    assert by(samples, "nixl_xfer_time_seconds_total", "worker") == {decode.id: 0.25}


async def test_drafts_are_counted_by_what_became_of_them(gateway, decode):
    decode.report(drafted_tokens=9, accepted_tokens=5, forced_tokens=2)
    await until(lambda: gateway.service.fleet.workers[decode.id].status.drafted_tokens)
    samples = await scrape(gateway)
    for kind, count in {"draft": 9, "accepted": 5, "forced": 2}.items():
        assert by(samples, f"spec_decode_num_{kind}_tokens_total", "worker") == {decode.id: count}


async def test_usage_is_counted_for_each_key_whatever_else_a_client_sends(start_gateway, decode):
    gateway = await start_gateway(decode, api_key=["first", "second", "idle"])
    decode.resumed_tokens = 16
    for salt in "abc":
        await gateway.complete(list(range(20)), bearer("first"), max_tokens=2, cache_salt=salt, user=salt)
    await gateway.complete("", bearer("second"))
    await gateway.complete("a", bearer("stranger"))

    first, second, idle = [await label_of(gateway, key) for key in ("first", "second", "idle")]
    samples = await scrape(gateway)
    assert by(samples, "prompt_tokens_total", "tenant") == {first: 60, second: 0, idle: 0}
    assert by(samples, "prompt_tokens_cached_total", "tenant") == {first: 48, second: 0, idle: 0}
    assert by(samples, "generation_tokens_total", "tenant") == {first: 6, second: 0, idle: 0}
    assert by(samples, "request_success_total", "tenant") == {first: 3, second: 0, idle: 0}
    assert by(samples, "request_failure_total", "tenant") == {first: 0, second: 1, idle: 0}


async def test_a_tenants_label_depends_on_the_fleet_secret_and_not_on_other_keys(start_gateway, start_worker, decode):
    key = "a-weak-key"
    gateway = await start_gateway(decode, api_key=["other", key])
    label = await label_of(gateway, key)
    assert await label_of(await start_gateway(decode, api_key=[key]), key) == label
    stranger = await start_gateway(await start_worker("decode", secret="s"), api_key=[key], fleet_secret="s")
    assert await label_of(stranger, key) != label

    await gateway.complete("a", bearer(key))
    assert label not in decode.got(Generate)[0].salt.hex() + hashlib.sha256(key.encode()).hexdigest()
    assert key not in (await gateway.http.get("/metrics")).text


async def test_each_token_after_the_first_piece_has_one_gap(gateway, decode):
    decode.pause_after = 1
    metrics = gateway.service.metrics
    answering = asyncio.create_task(gateway.complete("a", max_tokens=5))
    await until(lambda: metrics.totals().first_tokens)
    request = decode.got(Generate)[0]
    decode.send(Tokens([Output(request.id, [1000, 1001, 1002])]))
    await until(lambda: metrics.totals().later_tokens == 3)
    decode.send(Tokens([Output(request.id, [1003], "length")]))
    await answering

    samples = await scrape(gateway)
    assert by(samples, "time_to_first_token_seconds_count") == {"smol": 1}
    assert by(samples, "inter_token_latency_seconds_count") == {"smol": 4}
    assert by(samples, "generation_tokens_total", "tenant") == {"anonymous": 5}


def test_tokens_that_come_together_share_the_wait():
    apart, together = Histogram("", ""), Histogram("", "")
    for _ in range(4):
        apart.add(0.25)
    together.add(1.0, 4)
    assert (together.counts, together.seconds) == (apart.counts, apart.seconds)


def alert_expressions():
    return [
        rule["expr"]
        for group in yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
        for rule in group["rules"]
    ]


def dashboard_expressions():
    dashboard = json.loads((FILES / "dashboard.json").read_text())
    queries = [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    return queries + [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]


@pytest.mark.parametrize("expressions", [alert_expressions, dashboard_expressions])
async def test_the_chart_names_only_metrics_and_labels_that_a_new_gateway_exports(gateway, expressions):
    exported = defaultdict(lambda: defaultdict(set))
    for sample in await scrape(gateway):
        for label, value in sample.labels.items():
            exported[sample.name][label].add(value)
    from_prometheus = {"namespace", "job"}
    assert expressions()
    for expression in expressions():
        selectors = re.findall(r"(kvferry:\w+)(\{.*?\})?", expression)
        assert selectors, expression
        for name, matchers in selectors:
            assert name in exported, expression
            grouped = re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", expression)))
            assert set(grouped) - from_prometheus <= exported[name].keys(), expression
            for label, patterns in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                for pattern in patterns.split("|") if label not in from_prometheus else []:
                    assert any(re.fullmatch(pattern, value) for value in exported[name][label]), expression


async def test_the_manual_lists_every_metric(gateway):
    manual = (CHECKOUT / "docs/observability.md").read_text()
    names = {re.sub(r"^kvferry:|_(bucket|count|sum)$", "", sample.name) for sample in await scrape(gateway)}
    assert {name for name in names if f"`{name}`" not in manual} == set()
