"""The operator's autoscaler against a real gateway. The test stands in for the Deployment, and starts the workers."""

import asyncio

import pytest

from kvferry_gateway import fleet
from kvferry_operator.autoscaling import Autoscaler, loop
from kvferry_operator.cluster import ApiError
from kvferry_operator.owner import COMPONENT
from kvferry_operator.spec import Spec
from tests.gateway.waiting import until

KEY = {"Authorization": "Bearer operator-key"}
SPEC = {"model": {"name": "smol"}, "decode": {"minReplicas": 0, "maxReplicas": 2}, "autoscaling": {"idleSeconds": 0.2}}


class Scaled:
    def __init__(self, gateway):
        self.history = [1]
        self.refusal = None
        self.autoscaler = Autoscaler(self.scale, lambda: None)
        self.gateway = gateway
        self.pod = {
            "metadata": {"labels": {COMPONENT: "gateway"}},
            "spec": {"containers": [{"ports": [{"name": "http", "containerPort": gateway.port}]}]},
            "status": {"phase": "Running", "podIP": "127.0.0.1"},
        }

    def scale(self, deployment, replicas):
        if self.refusal:
            raise self.refusal
        self.history.append(replicas)

    def follow(self, spec=SPEC, key="operator-key\n", hold=False):
        metadata = {"namespace": "default", "name": "smol-decode", "resourceVersion": str(len(self.history))}
        deployment = {"metadata": metadata, "spec": {"replicas": self.history[-1]}}
        return self.autoscaler.follow(Spec.model_validate(spec), {"decode": deployment}, [self.pod], key, hold=hold)


@pytest.fixture
async def service(start_gateway, decode, monkeypatch):
    monkeypatch.setattr(loop, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(loop, "FIXED_POLL_SECONDS", 0.02)
    monkeypatch.setattr(fleet, "WORKER_WAIT_SECONDS", 0)
    service = Scaled(await start_gateway(decode, api_key=["operator-key"], wake_timeout=60, restart_timeout=0))
    yield service
    service.autoscaler.stop()


@pytest.mark.parametrize("rolling", [False, True])
async def test_a_service_at_zero_lists_its_model_and_a_request_wakes_it(service, decode, start_worker, rolling):
    gateway = service.gateway
    await until(lambda: service.follow().asleep)
    decode.die()
    await gateway.sees()
    assert (await gateway.http.get("/v1/models", headers=KEY)).json()["data"][0]["id"] == "smol"
    await asyncio.sleep(0.1)
    assert service.history == [1, 0]

    request = asyncio.create_task(gateway.complete("a", KEY))
    await until(lambda: service.follow(hold=rolling).decision == "scaled decode from 0 to 1: a request came")
    await asyncio.sleep(0.3)  # a start-up that outlasts idleSeconds
    assert service.history == [1, 0, 1]
    await start_worker("decode", port=decode.port)
    assert (await request).status_code == 200


@pytest.mark.parametrize("options", [{"hold": True}, {"spec": {"model": {"name": "smol"}}}])
async def test_replicas_that_a_rollout_or_another_scaler_has_are_left_alone(service, decode, options):
    decode.report(transports_used=["tcp/eth0"])
    await until(lambda: service.follow(**options).transports == ("tcp/eth0",))
    await asyncio.sleep(0.3)
    assert service.history == [1]


async def test_an_autoscaler_that_cannot_read_the_fleet_says_so_and_changes_nothing(service):
    await until(lambda: "401" in (service.follow(key="wrong").problem or ""))
    assert service.history == [1]
    await until(lambda: not service.follow().problem)


async def test_a_refused_write_is_reported_and_tried_again(service):
    service.refusal = ApiError(403, "forbidden")
    await until(lambda: service.follow().problem == "the operator cannot scale smol-decode: forbidden")
    service.refusal = None
    await until(lambda: service.follow().asleep)


@pytest.mark.parametrize("key", ["operator-key next-key", "operator-key\r\nnext-key\r\n"])
async def test_an_operator_key_that_is_being_rotated_goes_on_working(service, key):
    await until(lambda: service.follow(key=key).asleep)


async def test_an_operator_key_in_any_script_is_sent_and_so_stays_out_of_the_log(service):
    await until(lambda: "401" in (service.follow(key="ключ").problem or ""))
