import logging
import os

import pytest
from hypothesis import settings

pytest_plugins = ["combinations"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", HF_HUB_OFFLINE="1")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from harness import save_tiny

    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def caplog(caplog, monkeypatch):
    """Lightning's loggers do not pass their records up to pytest's handler."""
    for name in ("lightning", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    return caplog
