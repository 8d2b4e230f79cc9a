"""Cross entropy in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Labels(NamedTuple):
    target: Tensor
    weight: Tensor | None = None
    smoothing: float = 0.0
    ignore_index: int = -100
    softcap: float | None = None  # the logits go through softcap * tanh(logits / softcap) first


def soft_cap(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def cross_entropy(logits: Tensor, labels: Labels) -> Tensor:
    """Each row's loss, in at least fp32."""
    logits = soft_cap(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels.softcap)
    weight = None if labels.weight is None else labels.weight.to(logits.dtype)
    return F.cross_entropy(
        logits,
        labels.target,
        weight,
        ignore_index=labels.ignore_index,
        reduction="none",
        label_smoothing=labels.smoothing,
    )
