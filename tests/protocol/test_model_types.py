"""An unsupported model is refused before its weights are downloaded."""

import json

import pytest

from kvferry_protocol import model_files
from kvferry_protocol.errors import SetupError
from kvferry_protocol.model_types import supported_model_folder
from kvferry_protocol.settings import ModelSettings


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    def download(name, revision, allow_patterns, ignore_patterns):
        if "model*.safetensors" in allow_patterns:
            (tmp_path / "model.safetensors").touch()
        return tmp_path

    def fetch(config, weights=True, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return supported_model_folder(ModelSettings(model="org/model"), overrides, weights=weights)

    monkeypatch.setattr(model_files, "snapshot_download", download)
    return fetch


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "qwen2_moe"}, "'qwen2_moe' is not supported; these are: .*granite.*mixtral, phi3, qwen2"),
        ({"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}, "'ministral3' is not supported"),
        ([], "not a JSON object"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_come(fetch, tmp_path, config, message):
    with pytest.raises(SetupError, match=message):
        fetch(config)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_supported_model_gets_its_weights_if_they_are_wanted(fetch):
    assert not (fetch({"model_type": "qwen3"}, weights=False) / "model.safetensors").exists()
    assert (fetch({"model_type": "other"}, model_type="llama") / "model.safetensors").exists()
