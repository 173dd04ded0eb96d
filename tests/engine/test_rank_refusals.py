"""What several ranks cannot run is refused from the config, before any weights are fetched."""

import sys

import pytest
import torch

from kvferry_engine import loading
from kvferry_engine.sizing import StepLimits
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import WorkerSettings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several ranks need Linux")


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
def test_a_refusal_comes_before_the_download(tiny_llama, monkeypatch, given, reason):
    def config_only(settings, *, weights):
        assert not weights
        return tiny_llama[0]

    monkeypatch.setattr(loading, "model_folder", config_only)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    usual = {"model": "some/model", "fleet_secret": "s" * 32, "device": "cpu", "tensor_parallel_size": 2}
    policy = loading.Policy("decode", StepLimits(8, 8), StepLimits(8, 8))
    with pytest.raises(SetupError, match=reason):
        loading.start_ranks(WorkerSettings(**usual | given), policy)
