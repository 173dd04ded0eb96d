"""What tests/cluster/e2e does to a running service. A scenario sets up what it needs, so any can run alone or again."""

import json
import secrets
import time

from tests.cluster.client import MODEL, Answer, Traffic, say
from tests.cluster.service import until
from tests.operator.kube import CHART, Kube

SCENARIOS = {}
_IMAGES = ("localhost/kvferry:e2e", "localhost/kvferry:next")  # the same files under two names
EACH_GATEWAY = range(4)  # The Ingress takes the gateways in turn, and each learns of changes by itself.


def scenario(function):
    SCENARIOS[function.__name__.replace("_", "-")] = function
    return function


def _total(client, role, field):
    return sum(worker[field] for worker in client.workers(role))


def _await_workers(client, prefill, decode):
    def connected():
        return sorted(worker["role"] for worker in client.workers()) == ["decode"] * decode + ["prefill"] * prefill

    until("every gateway to see the workers", lambda: all(connected() for _ in EACH_GATEWAY))


def _start_with(service, client, prefill, decode):
    service.resize(prefill, decode)
    _await_workers(client, prefill, decode)


def _await_answers(traffic, count=4):
    wanted = len(traffic.answers) + count
    until("more answers", lambda: len(traffic.answers) >= wanted, 120)


def _begin_long_stream(service, client):
    """A long answer under way, its check, and the pod that is computing it."""
    answer, check = client.begin("long")
    until("the long answer to begin", lambda: answer.arrivals or check.done())
    (worker,) = until("its worker", lambda: [worker for worker in client.workers("decode") if worker["running"]], 30)
    return answer, check, service.pod_at(worker["host"])


def _change_a_setting(service):
    present = service.get()["spec"]["engine"].get("maxNumSeqs", 16)
    service.change(engine={"maxNumSeqs": present + 1})
    return present + 1


def _roll_a_setting(service, client):
    old = service.names("prefill", "decode")
    with Traffic(client) as traffic:
        seats = _change_a_setting(service)
        service.settle()
        _await_answers(traffic)
    assert not old & service.names()
    assert {worker["seats"] for worker in client.workers()} == {seats}


@scenario
def handover(service, client):
    """The Ingress wants a key, hides the metrics, and streams an answer whose KV crossed between pods."""
    _start_with(service, client, 1, 1)
    assert client.anonymous("/v1/models").status_code == 401
    assert client.anonymous("/metrics").status_code == 404
    received = _total(client, "decode", "kv_bytes_received")
    answer = client.ask(Answer("capital"))
    assert "Paris" in answer.text and len(answer.arrivals) > 1
    until("KV to cross", lambda: _total(client, "decode", "kv_bytes_received") > received, 30)
    until("pages to come through Redis", lambda: _total(client, "prefill", "published_pages"), 30)
    until("the transport to be in status", lambda: "tcp" in json.dumps(service.get()["status"].get("transfer")), 60)


@scenario
def scale_up(service, client):
    """`kubectl scale` adds a decode worker, which gets work."""
    _start_with(service, client, 1, 1)
    with Traffic(client):
        service.kube("scale", "kvf/smol", "--replicas=2")
        _await_workers(client, 1, 2)
        until("both to work", lambda: all(worker["generation_tokens"] for worker in client.workers("decode")), 120)


@scenario
def deleted_decode(service, client):
    """The pod that computes a stream is deleted with one second's grace."""
    _start_with(service, client, 1, 2)
    _, check, pod = _begin_long_stream(service, client)
    with Traffic(client):
        service.kube("delete", "pod", pod, "--now", "--wait=false")
        assert not check.done(), check.result() and "the stream ended before its pod was deleted"
        answer = check.result()
        service.settle()
    say(f"the long stream paused for at most {answer.longest_wait:.1f} s")


@scenario
def scale_down(service, client):
    """A scale-down removes the very worker that computes a long stream."""
    _start_with(service, client, 1, 2)
    _, check, pod = _begin_long_stream(service, client)
    service.kube("annotate", "pod", pod, "controller.kubernetes.io/pod-deletion-cost=-1")
    with Traffic(client):
        service.kube("scale", "kvf/smol", "--replicas=1")
        until("the pod to go", lambda: pod not in service.names())
        assert not check.done(), check.result() and "the stream ended before its pod did"
        answer = check.result()
    say(f"the long stream took {answer.arrivals[-1]:.0f} s and paused for at most {answer.longest_wait:.1f} s")


@scenario
def deleted_redis(service, client):
    """Redis is deleted, and workers publish their pages to the next one."""
    _start_with(service, client, 1, 1)
    with Traffic(client) as traffic:
        service.kube("delete", "pod", *service.names("redis"))
        service.settle()
        (redis,) = service.names("redis")
        count = ("exec", redis, "--", "sh", "-c", 'REDISCLI_AUTH="$REDIS_PASSWORD" redis-cli dbsize')
        until("pages in the new Redis", lambda: int(service.kube(*count)), 60)
        _await_answers(traffic)


@scenario
def changed_key(service, client):
    """A key is added, clients move to it, and the old one is revoked. No pod restarts."""
    _start_with(service, client, 1, 1)
    pods, old, new = service.names(), client.key, secrets.token_hex(16)

    def await_status(key, status):
        until(f"a {status}", lambda: all(client.get("/v1/models", key).status_code == status for _ in EACH_GATEWAY))

    with Traffic(client) as traffic:
        service.set_keys(old, new)
        await_status(new, 200)
        client.key = new
        _await_answers(traffic, 2)
        service.set_keys(new + "\n")
        await_status(old, 401)
        _await_answers(traffic, 2)
    service.settle()
    assert service.names() == pods


@scenario
def slow_answer(service, client):
    """Two answers, one streamed and one not, take over two minutes. The Ingress neither buffers nor cuts them."""
    _start_with(service, client, 1, 1)
    (pod,) = service.names("decode")
    service.limit_cpu(pod, "50m")
    try:
        (streamed, streaming), (_, whole) = client.begin("long"), client.begin("long", stream=False)
        pieces = []
        for _ in range(5):
            time.sleep(25)
            pieces.append(len(streamed.arrivals))
        assert not streaming.done() and not whole.done(), (streaming.result(), whole.result())
    finally:
        service.limit_cpu(pod, "1")
    assert pieces == sorted(set(pieces)), f"the stream stood still: {pieces} pieces"
    seconds = [check.result().arrivals[-1] for check in (streaming, whole)]
    say(f"streamed: {seconds[0]:.0f} s, at most {streamed.longest_wait:.1f} s apart; whole: {seconds[1]:.0f} s")


@scenario
def operator_upgrade(service, client):
    """`helm upgrade` to another image restarts none of the service's pods."""
    _start_with(service, client, 1, 1)
    system, pods = Kube(service.kube.folder, "kvferry-system"), service.names()
    tag = "next" if json.loads(system.helm("get", "values", "kvferry", "-ojson"))["image"]["tag"] == "e2e" else "e2e"
    with Traffic(client):
        system.helm("upgrade", "kvferry", CHART, "--reuse-values", "--set", f"image.tag={tag}", "--wait")
        # A repaired child shows that the new operator has been through this service.
        until("the old operator to go", lambda: len(system.get("pods")["items"]) == 1)
        service.kube("delete", "networkpolicy/smol-internal")
        until("the repair", lambda: service.kube.get("networkpolicy/smol-internal"))
        service.settle()
    assert service.names() == pods


@scenario
def rollout_image(service, client):
    """A new image and a new chat template replace every pod. Old gateways cannot use the new workers."""
    _start_with(service, client, 1, 1)
    old = service.pods("gateway", "prefill", "decode")
    image = next(image for image in _IMAGES if image != old[0]["spec"]["containers"][0]["image"])
    folder = "smol" if service.get()["spec"]["model"]["path"] != "smol" else "smol-edited"
    digest = client.workers()[0]["text_digest"]
    with Traffic(client) as traffic:
        service.change(image=image, model={"path": folder})
        service.settle()
        _await_answers(traffic)
    assert not {pod["metadata"]["name"] for pod in old} & service.names()
    assert digest not in {worker["text_digest"] for worker in client.workers()}


@scenario
def rollout_setting(service, client):
    """An engine setting replaces the workers, with GPUs to spare."""
    _start_with(service, client, 1, 1)
    _roll_a_setting(service, client)


@scenario
def broken_revision(service, client):
    """Workers of a new revision cannot start. The old ones go on serving, and status says why."""
    _start_with(service, client, 1, 1)
    decode = service.names("decode")
    with Traffic(client) as traffic:
        service.change(engine={"hfOverrides": {"model_type": "no_such_family", "architectures": ["NoSuchFamily"]}})
        try:
            until("the cause", lambda: "such" in service.condition("Ready").get("message", "").lower())
            ready = service.condition("Ready")
            say(f"{ready['reason']}: {ready['message']}")
            assert ready["status"] == "False" and service.condition("Available")["status"] == "True"
            _await_answers(traffic)
        finally:
            service.change(engine={"hfOverrides": None})
        service.settle()
    assert service.names("decode") == decode


@scenario
def no_spare_gpu(service, client):
    """Two workers on two GPUs are replaced."""
    _start_with(service, client, 1, 1)
    service.offer_gpus(2)
    _roll_a_setting(service, client)


@scenario
def single_gpu(service, client):
    """The only worker, on the only GPU, is replaced while requests wait."""
    _start_with(service, client, 0, 1)
    service.offer_gpus(1)
    _roll_a_setting(service, client)


@scenario
def scale_to_zero(service, client):
    """An idle service gives up its workers and still lists its model. A request wakes it."""
    scaled = {"replicas": None, "minReplicas": 0, "maxReplicas": 1}
    with Traffic(client):
        service.change(prefill=scaled, decode=scaled, autoscaling={"idleSeconds": 10})
        service.settle()
    until("the workers to go", lambda: not service.pods("prefill", "decode"))
    assert service.condition("Available")["status"] == "True"
    for _ in EACH_GATEWAY:
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == [MODEL]
    time.sleep(5)
    assert not service.pods("prefill", "decode"), "listing the models woke the service"
    generation = service.get()["metadata"]["generation"]
    say(f"the request that woke it waited {client.ask(Answer('ferry')).arrivals[0]:.0f} s")
    assert service.get()["metadata"]["generation"] == generation, "the autoscaler wrote the spec"
