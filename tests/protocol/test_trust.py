"""Rules that hold for all of the product's source, and for what it takes from a model's repository."""

import ast
from fnmatch import fnmatch
from pathlib import Path

from kvferry_protocol import model_files
from kvferry_protocol.settings import GatewaySettings, ModelSettings, WorkerSettings

ROOT = Path(__file__).parents[2]
PICKLING_MODULES = {"pickle", "cloudpickle", "dill", "marshal", "shelve", "joblib", "multiprocessing"}
PICKLING_CALLS = (
    *("torch.load", "torch.save", "ProcessPoolExecutor", "gather_object", "_object_list"),
    *("get_serialized_descs", "deserialize_descs"),  # NIXL's
)
UNSAFE_OPTIONS = {"allow_pickle", "trust_remote_code", "cache"}  # Numba's cache is pickled


def breaks_the_rule(node):
    match node:
        case ast.Import():
            return any(alias.name.partition(".")[0] in PICKLING_MODULES for alias in node.names)
        case ast.ImportFrom():
            return (node.module or "").partition(".")[0] in PICKLING_MODULES
        case ast.Call():
            return ast.unparse(node.func).endswith(PICKLING_CALLS)
        case ast.keyword(value=ast.Constant(value=True)):
            return node.arg in UNSAFE_OPTIONS
    return False


def test_nothing_pickles_or_asks_for_remote_code():
    folders = ("cli", "engine", "kernels", "operator", "protocol", "services")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 100
    found = [
        f"{path}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if breaks_the_rule(node)
    ]
    assert not found


def test_neither_code_nor_pickled_weights_are_downloaded(tmp_path, monkeypatch):
    wanted = ["config.json", "tokenizer.json", "chat_template.jinja", "model-00001-of-00002.safetensors"]
    listed = [*wanted, "modeling_x.py", "pytorch_model.bin", "training_args.bin", "model.pt", "original/params.json"]

    def download(name, revision, allow_patterns, ignore_patterns):
        for file in listed:
            if any(fnmatch(file, p) for p in allow_patterns) and not any(fnmatch(file, p) for p in ignore_patterns):
                (tmp_path / file).touch()
        return tmp_path

    monkeypatch.setattr(model_files, "snapshot_download", download)
    folder = model_files.model_folder(ModelSettings(model="org/model"), weights=True)
    assert {path.name for path in folder.iterdir()} == set(wanted)


def test_every_process_listens_on_loopback_and_needs_a_secret_unless_told_otherwise():
    for settings in (GatewaySettings, WorkerSettings):
        assert settings.model_fields["host"].default == "127.0.0.1"
        assert settings.model_fields["fleet_secret"].is_required()
