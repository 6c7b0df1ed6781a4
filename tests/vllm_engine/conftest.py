import os

import launch
import pytest
from tracking import save_text_model, save_vlm

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0", TORCH_COMPILE_DISABLE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1"
)
os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")  # or vLLM takes every core for a tiny model
launch.PRELOADED += ["openai", "vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return save_vlm(tmp_path_factory.mktemp("vlm"))
