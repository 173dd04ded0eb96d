"""What a worker makes of its settings and its model's files."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from kvferry_decode.main import POLICY
from kvferry_engine.loading import load
from kvferry_engine.memory import container_limit
from kvferry_engine.models.families import parse_config, read_config
from kvferry_engine.sizing import Memory, size_caches
from kvferry_protocol.errors import SetupError
from kvferry_protocol.reach import Full
from kvferry_protocol.settings import EngineSettings, WorkerSettings
from tests.engine.harness import worker
from tests.engine.simulation import layout_of
from tests.marks import needs_nixl
from tests.tiny_models import greedy, prompt_of, save_tiny_model

MIB = 2**20


def load_from(folder, **settings):
    settings = {"device": "cpu", "kv_cache_size": "8MiB"} | settings
    return load(WorkerSettings(model=str(folder), fleet_secret="secret", **settings), POLICY)


def test_the_fingerprint_follows_what_kv_depends_on_and_nothing_else(llama, tmp_path):
    copy = shutil.copytree(llama[0], tmp_path / "copy")
    usual = load_from(llama[0]).fingerprint
    assert load_from(copy, kv_cache_size="1MiB", max_num_seqs=3, enforce_eager=True).fingerprint == usual
    changes = [
        {"dtype": "float32"},
        {"page_size": 32},
        {"load_format": "dummy"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
    ]
    others = [load_from(copy, **change).fingerprint for change in changes]
    save_tiny_model(copy, seed=1, vocab_size=512)
    assert len({usual, *others, load_from(copy).fingerprint}) == 6


async def test_a_sharded_checkpoint_with_overrides_matches_transformers(llama, tmp_path):
    llama[1].save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = AutoModelForCausalLM.from_pretrained(tmp_path, num_hidden_layers=1)
    async with worker(tmp_path, hf_overrides='{"num_hidden_layers": 1}') as decode:
        assert (await decode.generate(prompt_of(20), 8)).tokens == greedy(model, prompt_of(20), 8)


@needs_nixl
async def test_dummy_weights_need_only_a_config_and_are_the_same_in_every_worker(llama, tmp_path):
    shutil.copy(llama[0] / "config.json", tmp_path)
    options = {"load_format": "dummy"}
    async with worker(tmp_path, "prefill", **options) as prefill, worker(tmp_path, **options) as decode:
        handed = await decode.generate(prompt_of(50), 8, through=prefill)
        assert handed.resumed == 48
        assert handed.tokens == (await decode.generate(prompt_of(50), 8, salt=b"cold")).tokens


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hf_overrides": {"model_type": "bert"}}, "'bert' is not supported; these are: .*llama"),
        ({"hf_overrides": {"hidden_size": "large"}}, "config is not valid"),
        ({"hf_overrides": {"intermediate_size": 128}}, r"down_proj.weight is \[64, 96\], but its config makes it"),
        ({"hf_overrides": {"num_hidden_layers": 3}}, "no tensor model.layers.2"),
        ({"hf_overrides": {"num_hidden_layers": 0}}, "num_hidden_layers must be"),
        ({"hf_overrides": {"hidden_act": "relu"}}, "'relu' is not supported"),
        ({"max_model_len": 5000}, "max_position_embeddings is 4,096"),
        ({"max_model_len": 4096, "kv_cache_size": "512KiB"}, "needs 1MiB .* is 512KiB; .*--max-model-len to 2048"),
        ({"kv_cache_size": "900TiB"}, "--kv-cache-size is 900TiB but this worker has"),
        ({"host_cache_size": "1KiB"}, "--host-cache-size must hold at least one page; raise it to 4KiB"),
    ],
)
def test_bad_settings_are_refused_by_name(llama, settings, message):
    with pytest.raises(SetupError, match=message):
        load_from(llama[0], **settings)


def test_damaged_files_are_refused_by_name(llama, tmp_path):
    with pytest.raises(SetupError, match=r"no config\.json"):
        load_from(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(SetupError, match="not a JSON object"):
        load_from(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((llama[0] / "config.json").read_text())))
    with pytest.raises(SetupError, match="could not read safetensors weights"):
        load_from(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((llama[0] / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(SetupError, match="could not read safetensors weights"):
        load_from(tmp_path)


def test_default_sizes_stay_within_memory_and_the_length_is_what_fits():
    layout = layout_of((Full(), 2))
    on_cpu = size_caches(EngineSettings(), layout, Memory(12 * MIB, 8 * MIB, None), 64, 10**6)
    assert (on_cpu.blocks + on_cpu.slab_blocks) * layout.block_bytes == 8 * MIB
    assert on_cpu.max_model_len == on_cpu.blocks * 16
    on_gpu = size_caches(EngineSettings(), layout, Memory(12 * MIB, 8 * MIB, 80 * MIB), 64, 4096)
    assert (on_gpu.blocks * layout.block_bytes, on_gpu.max_model_len) == (80 * MIB, 4096)


@pytest.mark.parametrize(("text", "limit"), [("max\n", None), ("9223372036854771712\n", None), ("1048576\n", MIB)])
def test_the_containers_limit_is_read_from_either_cgroup_version(tmp_path, text, limit):
    (tmp_path / "limit").write_text(text)
    assert container_limit((tmp_path / "absent", tmp_path / "limit")) == limit


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "stored", [{"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}]
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": LINEAR}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_parameters": LINEAR}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_theta": 1e6}, {"rope_type": "default", "rope_theta": 1e6}),
    ],
)
def test_a_rope_override_changes_what_it_names_and_keeps_the_rest(tmp_path, stored, overrides, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | stored))
    assert parse_config(read_config(tmp_path, overrides)).rope_parameters.items() >= expected.items()


def test_an_override_that_may_be_a_typo_is_named_in_the_log(llama, caplog):
    read_config(llama[0], {"max_position_embedings": 5, "vocab_size": 512})
    assert "['max_position_embedings']" in caplog.text
