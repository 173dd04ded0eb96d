import asyncio
import socket

import pytest

from kvferry_gateway import access, fleet, main
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import GatewaySettings
from tests.gateway.waiting import until


@pytest.fixture
def port():
    """Where a worker may later start."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(fleet, "WORKER_WAIT_SECONDS", 0)
    monkeypatch.setattr(access, "RELOAD_SECONDS", 0.01)


async def test_a_gateway_without_workers_is_live_and_shows_what_it_holds_until_the_client_leaves(start_gateway, port):
    gateway = await start_gateway(workers=[f"127.0.0.1:{port}"], wake_timeout=60)
    assert [(await gateway.http.get(path)).status_code for path in ("/live", "/health")] == [200, 503]
    request = asyncio.create_task(gateway.complete("a"))
    await until(lambda: gateway.service.fleet.held)
    assert 'kvferry:num_requests_held{model_name="smol"} 1.0' in (await gateway.http.get("/metrics")).text
    request.cancel()
    await until(lambda: not gateway.service.fleet.held)
    report = (await gateway.http.get("/fleet")).json()
    assert (report["held"], report["ever_held"]) == (0, 1)


async def test_a_request_that_no_worker_comes_for_gets_a_503(start_gateway, port):
    gateway = await start_gateway(workers=[f"127.0.0.1:{port}"], wake_timeout=0.05)
    response = await gateway.complete("a")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "no_worker")


async def test_a_request_for_another_model_wakes_nothing(start_gateway, port):
    gateway = await start_gateway(workers=[f"127.0.0.1:{port}"], wake_timeout=60)
    assert (await gateway.complete("a", model="other")).status_code == 404
    assert not gateway.service.fleet.ever_held


async def test_requests_queue_while_the_only_worker_is_replaced(start_gateway, start_worker, decode):
    gateway = await start_gateway(decode, wake_timeout=60, restart_timeout=0)
    decode.die()
    await gateway.sees()
    request = asyncio.create_task(gateway.complete("a"))
    await until(lambda: gateway.service.fleet.held)
    await start_worker("decode", port=decode.port, fingerprint="weights-b")
    assert (await request).status_code == 200


async def test_a_changed_key_file_replaces_its_keys_and_no_others(start_gateway, decode, tmp_path):
    own, clients = tmp_path / "own", tmp_path / "clients"
    own.write_text("own-key")
    clients.write_bytes(b"old-key\r\nkept-key\r\n")
    gateway = await start_gateway(decode, api_key_file=[str(own), str(clients)])

    async def status(key):
        return (await gateway.http.get("/fleet", headers={"Authorization": f"Bearer {key}"})).status_code

    assert [await status(key) for key in ("own-key", "old-key", "new-key")] == [200, 200, 401]
    clients.write_text("kept-key new-key\n")
    async with asyncio.timeout(10):
        while await status("new-key") != 200:
            await asyncio.sleep(0.02)
    assert [await status(key) for key in ("own-key", "kept-key", "old-key")] == [200, 200, 401]


def test_a_key_keeps_its_cache_when_it_moves_from_the_flag_to_a_file(tmp_path):
    (tmp_path / "keys").write_text("key\n")
    given, filed = access.Tenants(["key"], "secret"), access.Tenants([], "secret", None, [str(tmp_path / "keys")])
    assert filed.identify(b"Bearer key") == given.identify(b"Bearer key") is not None


@pytest.mark.parametrize("contents", [b"\n", b"\x80\x81key", None])
def test_a_key_file_without_keys_stops_start_up_by_name(tmp_path, contents):
    if contents:
        (tmp_path / "keys").write_bytes(contents)
    settings = GatewaySettings(model="m", fleet_secret="s", workers=["a:1"], api_key_file=[str(tmp_path / "keys")])
    with pytest.raises(SetupError, match="--api-key-file"):
        main.api_keys(settings, "127.0.0.1")
