"""One chaos run: the requests undisturbed, the same again under faults, and then what must hold of both."""

import re
from collections import Counter
from dataclasses import dataclass, field

from tests.chaos.faults import Faults
from tests.chaos.judge import compare
from tests.chaos.workload import Answer, Client, bodies

_SIGNS = {
    "fetches": r"fetched \d+ pages from",
    "fetches that fell back": r"could not fetch all its pages",
    "reads that timed out, and so were quarantined": r"a read timed out",
}


@dataclass
class Report:
    requests: int
    strikes: list
    continuations: int
    signs: dict
    choices: int = 0
    tokens: int = 0
    ties: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)


async def trial(cluster, model, seed, requests, faults, gap_seconds, say=print):
    asked = bodies(seed, requests)
    expected = await Client(cluster.http, "calm", asked).finish()
    failures = [answer for answer in expected if not isinstance(answer, Answer)]
    assert not failures, f"{len(failures)} requests failed with no fault, the first with {failures[0]!r}"
    await cluster.settled()
    say(f"{requests} requests answered undisturbed")

    continued, logged = await cluster.continuations(), {host: len(cluster.log(host)) for host in cluster.workers}
    client = Client(cluster.http, "chaos", asked)
    chaos = Faults(cluster, client, seed, say)
    await chaos.run(faults, max(requests // faults, 2), gap_seconds)
    answers = await client.finish()
    await cluster.settled()
    say("the fleet is whole and idle, with no page pinned or quarantined")
    async for _ in cluster.waiting("the directory to list every worker's pages", 0.5):
        workers = (await cluster.fleet()).values()
        if all(worker["published_pages"] or not worker["cached_bytes"].get("device") for worker in workers):
            break

    logs = "".join(cluster.log(host)[start:] for host, start in logged.items())
    signs = {name: len(re.findall(pattern, logs)) for name, pattern in _SIGNS.items()}
    report = Report(len(answers), chaos.struck, await cluster.continuations() - continued, signs)
    for (request_id, number, _), answer in zip(client.sent, answers, strict=True):
        if not isinstance(answer, Answer):
            report.problems.append(f"request {request_id} failed: {answer!r}")
            continue
        report.choices += len(answer.choices)
        report.tokens += answer.usage["completion_tokens"]
        try:
            report.ties += compare(model, asked[number], expected[number], answer)
        except AssertionError as error:
            report.problems.append(f"request {request_id}: {error}")

    losses = sum(strike.kind in ("kill decode", "drain decode") for strike in chaos.struck)
    if report.continuations < losses:
        report.problems.append(f"{losses} decode workers ended, but only {report.continuations} answers were continued")
    if not signs["fetches"]:
        report.problems.append("no page was handed over")
    report.problems += [
        f"{host} logged a traceback" for host in ("gateway", *cluster.workers) if "Traceback" in cluster.log(host)
    ]
    return report
