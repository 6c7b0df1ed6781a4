"""A vLLM server on the second card, with the trainer on the first."""

import os
from importlib.util import find_spec

import harness
import pytest
import torch

from lightning_grpo.rollout import VLLMServerRollout

pytestmark = [
    pytest.mark.skipif(harness.DEVICE != "cuda" or torch.cuda.device_count() < 2, reason="it needs 2 cards"),
    pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed"),
]


@pytest.mark.parametrize("transfer", ["folder", "nccl"])
def test_the_server_draws_with_each_steps_weights(transfer, tmp_path, monkeypatch):
    import serving
    import tracking

    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    folder = tracking.save_text_model(tmp_path / "base")
    second_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
    switches = serving.SWITCHES | {"CUDA_VISIBLE_DEVICES": second_card}
    flags = [*serving.PROCESSED, "--weight-transfer-config", '{"backend": "nccl"}']
    flags += ["--gpu-memory-utilization", "0.5"]  # other tests share the card
    with serving.serve(folder, tmp_path / "server.log", *flags, switches=switches) as server:
        run = tracking.train(folder, VLLMServerRollout(server.url, weight_transfer=transfer, retries=0))
    worst, from_untrained = tracking.gaps(run, folder)
    assert worst < 0.05  # a GPU's attention kernel may round float32 to TF32
    assert from_untrained > 0.3
