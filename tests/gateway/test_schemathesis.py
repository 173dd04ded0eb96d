"""Schemathesis against a live gateway, from the document that the gateway serves.

Random options mostly contradict each other, and a refusal hides whatever lies behind it. So a refused request is sent
again without the field that its error names, until it is answered. Set KVFERRY_FUZZ_EXAMPLES for a longer run.
"""

import asyncio
import collections
import os
import re

import hypothesis
import requests
import schemathesis
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from kvferry_gateway import main
from kvferry_gateway.access import OPEN_PATHS
from kvferry_protocol.messages import Accepted, Generate, Output, Score, Scored, Started, Tokens

EXAMPLES = int(os.environ.get("KVFERRY_FUZZ_EXAMPLES", 15))
KEY = {"Authorization": "Bearer fuzz"}
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
# What stands in for a refused field that cannot be left out.
PLAIN = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "input": "Hi", "tokens": [5]}


def briefly(request):
    """At most three tokens, with whatever scores were asked for."""

    def scores(count, alternatives):
        return [Score(-1.0, list(range(alternatives)), [-2.0] * alternatives)] * count

    sampling = request.sampling
    tokens = [1000, 173, 1001][: sampling.max_tokens]  # the second is a part of a character
    yield Accepted(request.id)
    yield Started(request.id, 0)
    if sampling.prompt_logprobs is not None and len(request.tokens) > 1:
        yield Scored(request.id, 1, scores(len(request.tokens) - 1, sampling.prompt_logprobs))
    made = None if sampling.logprobs is None else scores(len(tokens), sampling.logprobs)
    yield Tokens([Output(request.id, tokens, "length", made)])


def mended(body, error):
    """The body without the cause of `error`, or None if that is not a field of it."""
    field = re.match(r"\w*", error["param"] or "")[0]
    if error["code"] == "context_length_exceeded":
        lengths = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens")
        field = next((name for name in lengths if name in body), field)
    changed = body | {field: PLAIN[field]} if field in PLAIN else {name: body[name] for name in body.keys() - {field}}
    return None if changed == body else changed


def send(case, session, counts):
    counts[case.path, "cases"] += 1
    while True:
        response = case.call(session=session, headers=KEY)
        counts[case.path, response.status_code] += 1
        case.validate_response(response, checks=CHECKS)
        if response.status_code == 200:
            assert not re.search(r'^(event: error|data: \{"error")', response.text, re.MULTILINE)
            return
        if not isinstance(case.body, dict) or (body := mended(case.body, response.json()["error"])) is None:
            return
        case.body = body


def fuzz(operation, mode, session, counts):
    @hypothesis.seed(5)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def run(case):
        send(case, session, counts)

    run()


def fuzz_all(document, url):
    schema = schemathesis.openapi.from_dict(document)
    schema.config.update(base_url=url)
    schema.config.generation.update(with_security_parameters=False)
    counts = collections.Counter()
    with requests.Session() as session:
        session.trust_env = False
        for result in schema.get_all_operations():
            operation = result.ok()
            takes_input = operation.body or operation.path_parameters
            for mode in GenerationMode if takes_input else [GenerationMode.POSITIVE]:
                fuzz(operation, mode, session, counts)
    return counts


async def test_no_generated_request_gets_a_5xx_or_costs_a_worker_its_connection(start_gateway, decode):
    gateway = await start_gateway(decode, api_key=["fuzz"])
    decode.instead = briefly
    connected = gateway.service.fleet.workers[decode.id]
    document = (await gateway.http.get("/openapi.json", headers=KEY)).json()

    counts = await asyncio.to_thread(fuzz_all, document, f"http://127.0.0.1:{gateway.port}")
    print(sum(count for (_, status), count in counts.items() if status != "cases"), "requests:", dict(counts))

    assert gateway.service.fleet.workers[decode.id] is connected
    assert all(counts[path, 200] for path in document["paths"])
    for path in GENERATING:
        assert counts[path, 200] >= counts[path, "cases"] / 2 and counts[path, 400], counts
    samplings = [request.sampling for request in decode.got(Generate)]
    assert len(samplings) >= sum(counts[path, 200] for path in GENERATING)
    assert any(sampling.grammar for sampling in samplings)
    assert any(sampling.logprobs is not None for sampling in samplings)


async def test_the_document_is_valid_and_tells_of_every_route_and_who_may_call_it(start_gateway, decode, monkeypatch):
    apps, create_app = [], main.create_app
    monkeypatch.setattr(main, "create_app", lambda *arguments: apps.append(create_app(*arguments)) or apps[0])
    gateway = await start_gateway(decode, api_key=["fuzz"])
    document = (await gateway.http.get("/openapi.json", headers=KEY)).json()

    schemathesis.openapi.from_dict(document).validate()
    assert set(document["paths"]) == {route.path_format for route in apps[0]._app.routes}
    for path, item in document["paths"].items():
        method = "post" if "post" in item else "get"
        refused = (await gateway.http.request(method, path)).status_code == 401
        assert refused == bool(item[method].get("security", document["security"])) == (path not in OPEN_PATHS)
