"""`kvferry serve` starts, says what it does, and leaves nothing behind however it ends."""

import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from benchmarks.servers import KVFERRY
from tests.fleet.harness import Fleet, eventually, prompt_of

SMALL = "--dtype", "float32", "--kv-cache-size", "4MiB"
KEY = "the-key-of-the-search-team"
TENANTS = {"tenants": [{"name": "search", "keys": [KEY]}]}


@pytest.fixture
def temp():
    """The fleet's TMPDIR. pytest's own folders have paths too long for a Unix socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def assert_nothing_left(processes, temp):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    eventually(lambda: not any(map(running, processes)))
    assert list(temp.iterdir()) == []


def stall(fleet, key):
    """A connection with a request that cannot end, since the gateway waits for the rest of its body."""
    connection = http.client.HTTPConnection("127.0.0.1", fleet.port)
    connection.request("POST", "/v1/completions", b"{", {"Content-Length": "99", "Authorization": f"Bearer {key}"})
    fleet.get("/health")
    return closing(connection)


def test_the_printed_request_works_and_ctrl_c_ends_everything_quietly(tiny_llama, temp):
    name = "it's $HOME"
    with Fleet(tiny_llama[0], *SMALL, "--served-model-name", name, env={"TMPDIR": str(temp)}) as fleet:
        request = re.search(r"^  (curl .*?')\n\n", fleet.log(), re.MULTILINE | re.DOTALL)[1]
        reply = subprocess.check_output(request + " --noproxy 127.0.0.1 --silent --fail", shell=True, text=True)
        assert name in reply

        processes = fleet.processes()
        secret = fleet.member("gateway").environ()["KVFERRY_FLEET_SECRET"]
        assert secret not in fleet.log() + str([process.cmdline() for process in processes])
        listening = [c for process in processes for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

        with stall(fleet, "none") as connection:
            fleet.process.send_signal(signal.SIGINT)
            assert fleet.process.wait() == 0
            with pytest.raises(ConnectionError):
                connection.getresponse()
        assert "Traceback" not in fleet.log()
    assert_nothing_left(processes, temp)


def test_with_only_a_tenants_file_it_restarts_its_gateway_and_killing_it_ends_even_a_frozen_worker(
    tiny_llama, temp, tmp_path
):
    tenants = tmp_path / "tenants.json"
    tenants.write_text(json.dumps(TENANTS))
    with Fleet(tiny_llama[0], *SMALL, "--prefill", 0, "--tenants-file", tenants, env={"TMPDIR": str(temp)}) as fleet:
        assert "Bearer YOUR_KEY" in fleet.log()
        assert fleet.member("gateway").environ()["KVFERRY_API_KEY"] not in fleet.log()
        fleet.member("gateway").kill()
        eventually(lambda: "gateway is back" in fleet.log())
        assert [fleet.get(path, KEY)[0] for path in ("/v1/models", "/fleet")] == [200, 403]
        assert fleet.get("/v1/models")[0] == 401

        processes = fleet.processes()
        assert list(temp.iterdir())
        fleet.member("decode").suspend()
        fleet.process.kill()
        assert_nothing_left(processes, temp)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_while_loading_leaves_nothing(tiny_llama, temp, number):
    fleet = Fleet(tiny_llama[0], *SMALL, env={"TMPDIR": str(temp)})
    try:
        eventually(lambda: "Loading" in fleet.log())
        processes = fleet.processes()
        fleet.process.send_signal(number)
        assert_nothing_left(processes, temp)
        assert "Traceback" not in fleet.log()
    finally:
        fleet.stop()


def test_a_workers_start_up_error_is_reported_once_and_ends_the_fleet(tiny_llama, temp):
    command = [*KVFERRY, "serve", tiny_llama[0], "--port", "0", "--kv-cache-size", "64KiB", "--max-model-len", "4096"]
    result = subprocess.run(command, env=os.environ | {"TMPDIR": str(temp)}, capture_output=True, text=True)

    assert result.returncode == 1
    assert re.match(
        r"kvferry: error: (prefill|decode) did not start: .*--kv-cache-size", result.stderr.splitlines()[-1]
    )
    assert result.stderr.count("kvferry: error") == 1
    assert "Traceback" not in result.stderr
    assert list(temp.iterdir()) == []


def test_without_nixl_and_redis_it_says_so_and_serves_until_its_only_worker_cannot_start(tiny_llama, temp, tmp_path):
    # None in sys.modules makes a package look as if it were not installed, to the launcher and its children.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(nixl=None, triton=None)")
    (tmp_path / "rm").symlink_to(shutil.which("rm"))
    env = {"PYTHONPATH": str(tmp_path), "PATH": str(tmp_path), "TMPDIR": str(temp)}
    with Fleet(tiny_llama[0], *SMALL, env=env) as fleet:
        assert re.search("NIXL is not installed.*--prefill 0", fleet.log())
        assert "Neither redis-server nor valkey-server" in fleet.log()
        assert [worker["role"] for worker in fleet.workers()] == ["decode"]
        assert [fleet.complete(prompt_of(33), 2).cached_tokens for _ in range(2)] == [0, 32]

        processes = fleet.processes()
        (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'kvferry: error: no GPU'); os._exit(1)")
        fleet.member("decode").kill()
        assert fleet.process.wait() == 1
        assert fleet.log().endswith("kvferry: error: decode failed to start 3 times in a row: no GPU\n")
    assert_nothing_left(processes, temp)


def test_a_fleet_that_others_can_reach_shows_a_key_once_and_a_second_sigterm_ends_its_wait(tiny_llama):
    with Fleet(tiny_llama[0], *SMALL, "--prefill", 0, "--host", "0.0.0.0") as fleet:
        (key,) = re.findall(r"key: (\S+)", fleet.log())
        assert fleet.get("/v1/models")[0] == 401
        assert fleet.get("/v1/models", key)[0] == 200

        with stall(fleet, key) as connection:
            fleet.process.terminate()
            eventually(lambda: "A second signal stops at once" in fleet.log())
            fleet.process.terminate()
            assert fleet.process.wait() == 0
            with pytest.raises(ConnectionError):
                connection.getresponse()
        assert "Traceback" not in fleet.log()
