"""Copies from the host to a device."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies without waiting for the device's earlier work, where that is safe.

    On a Mac such a copy may read its source after that was freed (pytorch#189690).
    """
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))
