import asyncio
import hmac

import pytest

from kvferry_gateway.access import Tenant, Tenants
from kvferry_gateway.listening import api_keys
from kvferry_protocol.logs import formatter
from kvferry_protocol.messages import Generate
from kvferry_protocol.settings import GatewaySettings
from tests.gateway.waiting import until


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
async def gateway(start_gateway, decode):
    return await start_gateway(decode, api_key=["first\n", "second"])


async def test_everything_but_health_and_metrics_needs_a_key(gateway, decode):
    for headers in ({}, bearer("wrong"), bearer("firs"), {"Authorization": "Bearer"}, {"Authorization": "Basic first"}):
        for path in ("/v1/models", "/fleet", "/docs", "/health/", "/health%2F..%2Ffleet"):
            assert (await gateway.http.get(path, headers=headers)).status_code == 401, path
        reply = await gateway.complete("a", headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    assert not decode.received
    for path in ("/health", "/metrics"):
        assert (await gateway.http.get(path)).status_code == 200
    for headers in (bearer("first"), {"Authorization": "bearer  second"}):
        assert (await gateway.http.get("/fleet", headers=headers)).status_code == 200


async def test_a_host_header_that_looks_like_an_open_path_opens_nothing(gateway):
    for host in ("localhost/health?", "localhost/health#", "localhost/metrics?x="):
        assert (await gateway.http.get("/v1/models", headers={"Host": host})).status_code == 401


async def test_tenants_share_no_cache_and_a_salt_only_subdivides(gateway, decode):
    for key, cache_salt in (("first", None), ("second", None), ("first", "x"), ("second", "x"), ("first", None)):
        await gateway.complete("a", bearer(key), cache_salt=cache_salt)
    salts = [request.salt for request in decode.got(Generate)]
    assert len(set(salts)) == 4 and salts[0] == salts[-1]


async def test_gateways_of_one_service_give_a_tenant_the_same_salt(gateway, start_gateway, start_worker, decode):
    other = await start_worker("decode")
    await gateway.complete("a", bearer("second"))
    await (await start_gateway(other, api_key=["second"])).complete("a", bearer("second"))
    assert decode.got(Generate)[0].salt == other.got(Generate)[0].salt


def test_a_gateway_that_others_can_reach_always_has_a_key(capsys):
    def keys(host, **options):
        return api_keys(GatewaySettings(model="m", fleet_secret="s", workers=["w:1"], **options), host)

    assert keys("127.0.0.1") == keys("::1") == keys("0.0.0.0", disable_auth=True) == []
    assert keys("0.0.0.0", api_key=["given"]) == ["given"]
    assert not capsys.readouterr().out
    [generated] = keys("0.0.0.0")
    assert generated in capsys.readouterr().out
    assert keys("::") not in ([], [generated])


def test_a_bare_key_keeps_the_salt_and_label_under_which_its_pages_were_saved():
    salt, label = (hmac.digest(b"s", b"tenant\0%b\0k" % kind, "sha256") for kind in (b"key", b"label"))
    assert Tenants(["k"], "s").identify(b"Bearer k") == Tenant(label.hex()[:12], salt, admin=True)
    assert Tenants([], "s").identify(b"").salt == hmac.digest(b"s", b"tenant\0anonymous\0", "sha256")


async def test_a_keyless_gateway_refuses_pages_of_other_hosts_and_serves_everything_else(start_gateway, decode):
    gateway = await start_gateway(decode)
    rebound = f"site.example:{gateway.port}"
    for origin in (f"http://{rebound}", "null", "http://localhost.site.example", "HTTPS://127.0.0.1.site.example"):
        reply = await gateway.complete("a", {"Origin": origin, "Host": rebound})
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "forbidden_origin")
    assert not decode.got(Generate)
    for origin in ("http://localhost:3000", "http://[::1]", "https://127.0.0.1:8", "http://ui.localhost", "app://ui"):
        assert (await gateway.complete("a", {"Origin": origin})).status_code == 200
    assert (await gateway.complete("a", {"Host": "host.docker.internal"})).status_code == 200


@pytest.mark.parametrize("options", [{"api_key": ["k"]}, {"disable_auth": True}])
async def test_a_key_or_turning_authentication_off_admits_any_origin(start_gateway, decode, options):
    gateway = await start_gateway(decode, **options)
    assert (await gateway.complete("a", bearer("k") | {"Origin": "https://site.example"})).status_code == 200


async def test_a_client_cannot_name_a_peer(gateway, decode):
    peer = {"worker_id": "mine", "host": "127.0.0.1", "port": decode.port}
    for fields in ({}, {"source": peer}, {"kv_transfer_params": peer}, {"bootstrap_host": peer["host"]}):
        await gateway.complete("a", bearer("first"), **fields)
    assert {request.source for request in decode.got(Generate)} == {None}


async def test_prompts_and_keys_reach_no_log_metric_or_status_even_in_a_traceback(
    start_gateway, decode, caplog, monkeypatch
):
    caplog.set_level("DEBUG", "kvferry")
    caplog.handler.setFormatter(formatter("gateway"))
    private, key = "Confidential", "my-own-key"
    gateway = await start_gateway(decode, api_key=[key])

    def fail(*arguments, **options):
        raise ExceptionGroup(private, [KeyError(private)]) from ValueError(private)

    for fields in ({}, {private: 1}, {"max_tokens": private}, {"logit_bias": {private: 1}}, {"model": private}):
        await gateway.complete(private, bearer(key), user=private, cache_salt=private, **fields)
    await gateway.complete(private, bearer(private))
    shown = [(await gateway.http.get(path, headers=bearer(key))).text for path in ("/metrics", "/fleet")]
    monkeypatch.setattr(type(gateway.service), "check_model", fail)
    assert (await gateway.http.get("/v1/models/smol", headers=bearer(key))).status_code == 500
    asyncio.get_running_loop().call_soon(fail, private)
    await until(lambda: caplog.text.count("\nKeyError") == 2)
    assert "in fail" in caplog.text and "\nValueError" in caplog.text
    for text in (caplog.text, *shown):
        assert private not in text and key not in text


async def test_a_trailing_newline_does_not_take_a_tenant_to_an_admins_path(start_gateway, decode, tmp_path):
    file = tmp_path / "tenants.yaml"
    file.write_text("tenants: [{name: search, keys: [plain]}]")
    gateway = await start_gateway(decode, tenants_file=str(file))
    assert (await gateway.http.get("/fleet%0A", headers=bearer("plain"))).status_code == 403
