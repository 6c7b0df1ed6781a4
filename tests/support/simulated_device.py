"""Importing this gives the process an accelerator named "sim". `make test-device` builds the library."""

import ctypes
import types
from pathlib import Path

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_grpo.ops import packed_attention

_library = ctypes.CDLL(str(Path(__file__).parents[2] / ".venv" / "simulated_device.so"))
capacity, live, peak, side_copies = (
    ctypes.c_int64.in_dll(_library, name) for name in ("capacity", "live", "peak", "side_copies")
)
capacity.value = ROOMY = 8 << 30

_module = types.ModuleType("torch.sim")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=torch.accelerator.device_index,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    # It draws from the CPU's generator.
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
)
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", _module)
DEVICE = torch.device("sim", 0)
packed_attention.LOWER_RIGHT_DEVICES += ("sim",)


class Simulated(CPUAccelerator):
    def setup_device(self, device):
        pass


def on_device(options):
    """A Trainer's arguments, changed to run here."""
    options = options | {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, Simulated())}
    if "mixed" in options.get("precision", ""):
        precision = options.pop("precision")
        scaler = torch.GradScaler("sim", init_scale=256) if precision == "16-mixed" else None
        options["plugins"] = [MixedPrecision(precision, "sim", scaler)]
    return options
