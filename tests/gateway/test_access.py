import pytest

from kvferry_gateway.listening import api_keys
from kvferry_protocol.messages import Generate
from kvferry_protocol.settings import GatewaySettings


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
