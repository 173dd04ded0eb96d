"""What several ranks cannot run is refused from the config, before any weights are fetched."""

import sys

import pytest
import torch

from kvferry import LLM, serve
from kvferry.plan import ServeSettings
from kvferry_engine import loading
from kvferry_engine.sizing import StepLimits
from kvferry_protocol import model_types
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import WorkerSettings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several ranks need Linux")


@pytest.fixture(autouse=True)
def hub_without_weights(tiny_llama, monkeypatch):
    def config_only(settings, *, weights):
        assert not weights
        return tiny_llama[0]

    for module in (loading, model_types):
        monkeypatch.setattr(module, "model_folder", config_only)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"tensor_parallel_size": 3}, "these sizes do"),
        ({"enable_dp_attention": True}, "latent attention"),
        ({"device": "cuda"}, "sees 1 GPU"),
        ({"hf_overrides": {"quantization_config": {"quant_method": "bitsandbytes"}}}, "bitsandbytes"),
    ],
    ids=["size", "attention", "gpus", "format"],
)
def test_a_refusal_comes_before_the_download(monkeypatch, given, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    usual = {"model": "some/model", "fleet_secret": "s" * 32, "device": "cpu", "tensor_parallel_size": 2}
    policy = loading.Policy("decode", StepLimits(8, 8), StepLimits(8, 8))
    with pytest.raises(SetupError, match=reason):
        loading.start_ranks(WorkerSettings(**usual | given), policy)


@pytest.mark.parametrize("name", ["tensor_parallel_size", "prefill_tensor_parallel_size"])
def test_serve_refuses_a_size_before_it_downloads_for_its_workers(monkeypatch, name):
    monkeypatch.setattr(serve.signal, "signal", lambda *_: None)
    monkeypatch.setattr(serve, "_fit_to_install", lambda settings: settings)
    with pytest.raises(SetupError, match="these sizes do"):
        serve.main(ServeSettings(model="some/model", host="127.0.0.1", port=0, device="cpu", **{name: 3}))


def test_llm_refuses_a_size_before_it_downloads():
    with pytest.raises(SetupError, match="these sizes do"):
        LLM("some/model", device="cpu", tensor_parallel_size=3)
