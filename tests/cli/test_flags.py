"""Flags, variables, and what the command says when they are wrong."""

import os
import socket
import subprocess
import sys
from importlib import metadata

import pytest
from pydantic import SecretStr
from typer.main import get_command

from benchmarks.servers import KVFERRY
from kvferry import flags
from kvferry.machine import count_amd_gpus
from kvferry.main import app
from kvferry.plan import ServeSettings, check_gpus, plan_gateway, plan_workers
from kvferry_operator.settings import OperatorSettings
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import GatewaySettings, WorkerSettings

MODELS = {
    "serve": ServeSettings,
    "gateway": GatewaySettings,
    "prefill": WorkerSettings,
    "decode": WorkerSettings,
    "operator": OperatorSettings,
}


def run(*arguments, env=None):
    command = [*KVFERRY, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=120)


@pytest.fixture
def read(monkeypatch):
    """The settings that a command would run with."""

    def read(command, *arguments, env=None):
        with monkeypatch.context() as patch:
            for name, value in (env or {}).items():
                patch.setenv(name, value)
            values = get_command(app).commands[command].make_context(command, list(arguments)).params
        return flags.parse(MODELS[command], {name: values[name] for name in values if name != "listener_fd"})

    return read


@pytest.mark.parametrize("command", MODELS)
def test_help_names_the_flag_and_variable_of_every_setting(command):
    text = run(command, "--help").stdout
    hidden = {"model", "workers", "fleet_secret"} if command == "serve" else set()
    for name in MODELS[command].model_fields.keys() - hidden:
        assert f"--{name.replace('_', '-')}" in text.split()
        assert f"KVFERRY_{name.upper()}" in text


def test_version_is_the_packages():
    assert run("--version").stdout == f"kvferry {metadata.version('kvferry')}\n"


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("kvferry.main", {"torch", "transformers", "huggingface_hub", "fastapi", "kopf"}),
        ("kvferry.serve", {"torch", "transformers", "fastapi"}),
    ],
)
def test_the_command_does_not_import_what_only_its_children_need(module, absent):
    code = f"import sys, {module}; print(*sys.modules)"
    assert absent.isdisjoint(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_a_flag_beats_a_variable_which_beats_the_default(read):
    settings = read("serve", "m", "--port", "1", env={"KVFERRY_PORT": "2", "KVFERRY_DECODE": "3"})
    assert (settings.port, settings.decode, settings.prefill) == (1, 3, 1)


def test_variables_are_read_as_people_and_secrets_write_them(read):
    env = {
        "KVFERRY_MODEL": "org/model\n",
        "KVFERRY_API_KEY": "one  two\r\nthree\n",
        "KVFERRY_KV_CACHE_SIZE": "4Gi",
        "KVFERRY_HF_OVERRIDES": '{"rope_theta": 10}',
        "KVFERRY_ENFORCE_EAGER": "true",
        "KVFERRY_DISABLE_AUTH": "false",
        "KVFERRY_MAX_MODEL_LEN": "",
    }
    settings = read("serve", env=env)
    assert settings.model == "org/model"
    assert [key.get_secret_value() for key in settings.api_key] == ["one", "two", "three"]
    assert (settings.kv_cache_size, settings.hf_overrides) == (4 * 2**30, {"rope_theta": 10})
    assert (settings.enforce_eager, settings.disable_auth, settings.max_model_len) == (True, False, None)


def test_children_read_back_exactly_what_serve_was_told(read, tmp_path):
    template = "{% for m in messages %}\n'{{ m.content }}' $HOME é{% endfor %}"
    plain = "--api-key a --api-key b --kv-cache-size 1.5GiB --page-size 32 --enforce-eager --host 0.0.0.0"
    plain += " --disk-cache-dir cache --disk-cache-size 2Gi"
    spaced = "my model", "--chat-template", template, "--hf-overrides", '{"a": [1, null]}'
    settings = read("serve", *plain.split(), *spaced)
    gateway = read("gateway", env=plan_gateway(settings, [7, 8]).env)
    worker = read("decode", env=plan_workers(settings, [7, 8], [], tmp_path)[0].env)

    assert gateway.workers == ["127.0.0.1:7", "127.0.0.1:8"]
    assert (worker.host, worker.port, worker.local_workers, worker.core_table) == ("127.0.0.1", 7, 2, str(tmp_path))
    for child, own in ((gateway, {"workers"}), (worker, {"host", "port", "core_table"})):
        for name in (type(child).model_fields.keys() & ServeSettings.model_fields.keys()) - own:
            assert getattr(child, name) == getattr(settings, name)


def test_fleets_can_be_told_to_share_one_core_table(read, tmp_path):
    members = plan_workers(read("serve", "m", "--core-table", "shared"), [7, 8], [], tmp_path)
    assert [member.env["KVFERRY_CORE_TABLE"] for member in members] == ["shared"] * 2


def test_a_key_with_a_space_is_refused_and_not_split_into_two():
    with pytest.raises(SetupError, match="--api-key cannot contain whitespace"):
        plan_gateway(ServeSettings(model="m", api_key=[SecretStr("a long key")]), [1])


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([], [(None, "3")] * 3),
        (["5"], [("5", "3")] * 3),
        (["2", "5"], [("2", "2"), ("5", "1"), ("2", "2")]),
        (["0", "1", "2", "3"], [("0", "1"), ("1", "1"), ("2", "1")]),
    ],
)
def test_workers_are_spread_over_the_gpus_and_told_how_many_share_theirs(gpus, expected, tmp_path):
    members = plan_workers(ServeSettings(model="m", decode=2), [1, 2, 3], gpus, tmp_path)
    assert [member.command for member in members] == ["decode", "decode", "prefill"]
    assert [(m.env.get("CUDA_VISIBLE_DEVICES"), m.env["KVFERRY_DEVICE_WORKERS"]) for m in members] == expected


@pytest.mark.parametrize(
    ("gpus", "sizes", "expected"),
    [
        ("0123", (2, None), [("0,1", "2", "1"), ("2,3", "2", "1")]),
        ("57", (2, None), [("5,7", "2", "2"), ("5,7", "2", "2")]),
        ("012", (1, 2), [("0", "1", "1"), ("1,2", "2", "1")]),
        ("012", (2, 1), [("0,1", "2", "1"), ("2", "1", "1")]),
        ("012", (2, 2), [("0,1", "2", "2"), ("2,0", "2", "2")]),
    ],
)
def test_each_rank_of_a_worker_gets_a_gpu_of_its_own(gpus, sizes, expected, tmp_path):
    settings = ServeSettings(model="m", tensor_parallel_size=sizes[0], prefill_tensor_parallel_size=sizes[1])
    envs = [member.env for member in plan_workers(settings, [1, 2], list(gpus), tmp_path)]
    names = "CUDA_VISIBLE_DEVICES", "KVFERRY_TENSOR_PARALLEL_SIZE", "KVFERRY_DEVICE_WORKERS"
    assert [tuple(env[name] for name in names) for env in envs] == expected
    assert all(env["HIP_VISIBLE_DEVICES"] == env["CUDA_VISIBLE_DEVICES"] for env in envs)


@pytest.mark.parametrize("name", ["tensor_parallel_size", "prefill_tensor_parallel_size"])
def test_more_ranks_than_gpus_are_refused_by_the_flag_that_asks_for_them(name):
    with pytest.raises(SetupError, match=f"^--{name.replace('_', '-')} is 4, but only 2 GPUs are visible"):
        check_gpus(ServeSettings(model="m", **{name: 4}), ["0", "1"])


def test_amd_gpus_are_those_whose_device_files_are_there(tmp_path, monkeypatch):
    monkeypatch.delenv("ROCR_VISIBLE_DEVICES", raising=False)
    (tmp_path / "dev/dri").mkdir(parents=True)
    for node, (simds, minor) in enumerate([(0, 0), (1216, 128), (1216, 136), (1216, 144)]):
        folder = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}"
        folder.mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count {simds}\ndrm_render_minor {minor}\n")
        if minor != 136:
            (tmp_path / f"dev/dri/renderD{minor}").touch()
    assert count_amd_gpus(tmp_path) == 2


def assert_one_error(result, *words):
    assert result.returncode == 1
    assert result.stderr.startswith("kvferry: error: ")
    assert result.stderr.count("\n") == 1
    for word in words:
        assert word in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("serve m --kv-cache-size lots", ["--kv-cache-size", "'lots' is not a size"]),
        ("serve m --dtype int8", ["--dtype", "bfloat16"]),
        ("serve m --hf-overrides {", ["--hf-overrides"]),
        ("serve m --decode 0", ["--decode", "1"]),
        ("serve m --port 70000", ["--port", "65535"]),
        ("serve m --prefill 0 --disaggregate always", ["--disaggregate always", "--prefill 0"]),
        ("serve m --disk-cache-size 1GiB", ["--disk-cache-size needs --disk-cache-dir"]),
        ("serve ./no/such/folder --port 0", ["./no/such/folder", "neither a folder nor a model"]),
        ("decode --model m", ["--fleet-secret (or KVFERRY_FLEET_SECRET) is required"]),
        ("operator", ["--image"]),
    ],
)
def test_a_bad_setting_gets_one_line_that_names_it(arguments, words):
    assert_one_error(run(*arguments.split()), *words)


def test_a_bad_variable_is_named_too():
    assert_one_error(run("serve", "m", env={"KVFERRY_MAX_MODEL_LEN": "8k"}), "KVFERRY_MAX_MODEL_LEN")


def test_a_port_in_use_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_error(run("serve", "./no/such/folder", "--port", taken.getsockname()[1]), "in use", "--port")
