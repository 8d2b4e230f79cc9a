"""Keeps a reference's fp32 matmuls in fp32."""

import contextlib

import torch
from torch import Tensor

from fasttx import torch_internals


def disable_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """Return a context in which autocast is off for the device of `x`."""
    device = x.device.type
    is_enabled = device != "meta" and torch.is_autocast_enabled(device)
    return torch_internals.disable_autocast(device) if is_enabled else contextlib.nullcontext()
